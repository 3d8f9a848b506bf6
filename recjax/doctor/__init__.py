"""The checks of `recjax doctor`. Each returns what it found, or raises an error with the cure."""
