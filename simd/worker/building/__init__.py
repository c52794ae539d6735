"""From the daemon's spec to a wrapped env."""
