"""What `simd doctor`, `simd check` and `simd replay` find out. All try things for real."""
