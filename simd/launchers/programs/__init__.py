"""A simulator's programs: the ports they get, the signs that they are ready, and an env's `processes`."""
