"""The machine: its processes, memory, GPUs, logs and folders. Nothing here knows what an env is."""
