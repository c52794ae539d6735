"""What runs in an env's own interpreter: Python 3.9 on, with only numpy, protobuf and gymnasium or gym."""
