"""The ways into the daemon: REST, gRPC, the local socket and systemd."""
