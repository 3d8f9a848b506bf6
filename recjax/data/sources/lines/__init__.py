"""The parts of reading text: cutting it between rows, its header, its fields, and JSON."""
