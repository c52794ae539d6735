"""The worker's half of each simulator: a module with `make(options, kwargs)`, which returns an env."""
