"""The gRPC port. It relays calls between streams and workers, on threads of its own, and decodes no value."""
