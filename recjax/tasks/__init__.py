"""What is learned: features, losses, outputs and metrics."""

TASKS = {"ranking": "recjax.tasks.ranking:Ranking"}
"""The class of each built-in `task.kind`."""
