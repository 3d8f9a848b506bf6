"""The ways in which a parameter store fails. None of them is ever answered with a default."""

from recjax.errors import TransientError


class StoreError(OSError):
    """A store cannot give a model's rows. The message never holds a password."""


class StoreUnavailableError(StoreError):
    """The store cannot be reached, opened or read, or does not answer in time."""


class StoreOutageError(StoreUnavailableError, TransientError):
    """The store is down or slow, which may pass. A wrong password or a damaged file will not."""


StoreOutageError.__name__ = "StoreUnavailableError"  # The public name, which a 503 shows.


class LostRowsError(StoreError):
    """The store was filled with this model's rows, but some are gone or damaged."""


class WrongModelError(StoreError):
    """The store holds the rows of other models, or of none."""
