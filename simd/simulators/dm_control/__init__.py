"""dm_control."""
