"""What a program has set up in its own process, on its way to the workers. Its script never runs there."""
