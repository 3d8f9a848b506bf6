"""A run and its checkpoints: where it starts, what it saves, and what may change between."""
