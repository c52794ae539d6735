"""Simulators that step many envs at once. Each process is one row of the session, and holds many of the view's."""
