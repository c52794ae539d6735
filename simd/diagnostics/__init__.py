"""What `simd doctor` and `simd check` find out. Both try things for real, on a private daemon."""
