"""What preprocessing learns from the training rows, and the transform that applies it."""
