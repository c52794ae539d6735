"""Which daemon gets which instances: one host, a list of them, or Ray."""
