"""Runs side by side: their figures, the settings that differ, and what is beyond sampling error."""
