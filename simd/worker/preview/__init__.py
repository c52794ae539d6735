"""Pictures of a running env, for operators."""
