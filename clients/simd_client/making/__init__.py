"""What says how to make an env: the recipe, simd's own keywords, and a callable as it travels."""
