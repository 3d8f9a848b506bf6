"""Checkpoints that any mesh can restore. `docs/checkpoints.md` describes their files."""
