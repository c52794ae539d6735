"""The machine: its processes, memory, GPUs, displays and folders. Nothing here knows what an env is."""
