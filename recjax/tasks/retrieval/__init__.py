"""Tasks that find items in a catalogue, and what they share."""
