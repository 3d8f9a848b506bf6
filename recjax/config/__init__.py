"""A run's settings, from a file to dataclasses."""
