"""Searches over runs for the best settings, with Optuna."""
