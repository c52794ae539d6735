"""`make proof-gpu`: what only a real card can show."""
