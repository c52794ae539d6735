"""MuJoCo, which Gymnasium's robots, dm_control, robosuite and Meta-World all go through."""
