"""Placement by Ray. Only `options` can be imported without Ray."""
