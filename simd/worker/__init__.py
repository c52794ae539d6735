"""What runs in an env's own interpreter: Python 3.8 on, with only numpy, protobuf and gymnasium or gym."""
