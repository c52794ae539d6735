"""Envs that live wholly in the worker: any Gymnasium id or factory."""
