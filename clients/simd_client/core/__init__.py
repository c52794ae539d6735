"""What every kind of env is a view of."""
