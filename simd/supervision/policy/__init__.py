"""Decisions, as pure functions of figures that are passed in."""
