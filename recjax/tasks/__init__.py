"""What is learned: features, losses, outputs and metrics."""

TASKS = {
    "ranking": "recjax.tasks.ranking:Ranking",
    "two_tower": "recjax.tasks.retrieval.two_tower:TwoTower",
    "next_item": "recjax.tasks.retrieval.next_item:NextItem",
}
"""The class of each built-in `task.kind`."""
