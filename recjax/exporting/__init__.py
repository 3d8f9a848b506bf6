"""A trained model to an export."""
