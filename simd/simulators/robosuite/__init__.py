"""robosuite, and benchmarks such as LIBERO that are built on it."""
