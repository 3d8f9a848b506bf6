"""Drafts a first config from a sample of a table, for `recjax init`."""
