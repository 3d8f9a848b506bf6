"""What is learned: features, losses, outputs and metrics."""
