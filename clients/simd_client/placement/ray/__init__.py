"""Placement by Ray."""
