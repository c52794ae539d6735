"""The Arcade Learning Environment."""
