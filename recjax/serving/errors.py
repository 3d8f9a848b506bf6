"""The ways in which a parameter store fails. None of them is ever answered with a default."""

from recjax.errors import TransientError


class StoreError(OSError):
    """A store cannot give a model's rows. The message never holds a password."""


class StoreUnavailableError(StoreError, TransientError):
    """The store cannot be reached, opened or read, or does not answer in time."""


class LostRowsError(StoreError):
    """The store was filled with this model's rows, but some are gone or damaged."""


class WrongModelError(StoreError):
    """The store holds the rows of other models, or of none."""
