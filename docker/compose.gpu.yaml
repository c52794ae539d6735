# NVIDIA GPUs, through the NVIDIA Container Toolkit.
services:
  simd:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, graphics, utility, compute]
    # Some drivers tell each process's VRAM only by its pid on the host. If `simd ps` shows it as unknown:
    #pid: host
