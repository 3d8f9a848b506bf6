"""Host batches to device batches."""
