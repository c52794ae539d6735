# docker compose -f docker/compose.yaml up --detach
# Add -f docker/compose.gpu.yaml, compose.webots.yaml or compose.rlbench.yaml for those.
name: simd

services:
  simd:
    image: simd:local
    pull_policy: build # never a registry's image of the same name
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${SIMD_BASE:-debian:12-slim}
    hostname: simd # a container with another name would leave this one's part of the state folder alone
    restart: unless-stopped
    # Loopback only: Docker's port rules bypass the host's firewall. If you move these ports, keep them adjacent.
    # Before you publish them further, turn TLS on in config/simd.toml.
    ports:
      - 127.0.0.1:7463:7463
      - 127.0.0.1:7464:7464
    environment:
      SIMD_TOKEN: ${SIMD_TOKEN:-} # if empty, the daemon makes one and keeps it in the volume
    volumes:
      - state:/var/lib/simd
      # A folder, since a mounted file does not follow an editor's save.
      - ${SIMD_CONFIG_DIR:-./config}:/etc/simd:ro
    shm_size: 1gb # for X servers and envs; simd's own shared memory does not count against it
    stop_grace_period: 30s
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

volumes:
  state:
