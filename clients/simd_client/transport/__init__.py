"""The two ways in which calls reach workers: `local` on the same host, and `grpc` from anywhere."""
