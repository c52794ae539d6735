"""Webots: one simulator for each instance, whose extern controller is the worker."""
