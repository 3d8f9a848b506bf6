"""Raw values to numbers and keys, by rules that stored data depends on."""
