"""RLBench, whose CoppeliaSim is a library inside the worker."""
