"""Instances and their processes: who is let in, how each is started and watched, and why it ended."""
