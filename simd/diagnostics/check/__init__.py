"""`simd check`: one env, put through its paces on a private daemon."""
