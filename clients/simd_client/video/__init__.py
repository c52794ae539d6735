"""From observations to video files."""
