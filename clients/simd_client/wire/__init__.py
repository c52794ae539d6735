"""What crosses a process boundary. Workers load this too, so it needs only numpy and protobuf."""
