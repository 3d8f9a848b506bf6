"""Saves tables and NNX objects, and restores them on any mesh. See `docs/checkpoints.md`."""
