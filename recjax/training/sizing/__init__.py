"""What a run would cost: whether it fits, what it compiles to, and how fast it goes."""
