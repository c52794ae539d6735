"""What the jobs that run many episodes share: evaluations and collections of demos."""
