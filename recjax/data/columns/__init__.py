"""What each column means: a config's `[data]` table, and the schema that spells it out."""
