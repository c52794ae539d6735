"""`simd replay`: a journal run again, call by call."""
