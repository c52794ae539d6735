"""Simulators that step many envs at once. The whole batch is one row of a request, and one of its reply."""
