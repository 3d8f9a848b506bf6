"""The errors that tell a user's mistake, and a failure that may pass, from a fault in recjax."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, file or argument is wrong. The message names the cause and the cure.

    Commands print it without a traceback and exit with status 2.
    """


class TransientError(Exception):
    """Something failed that may work later, such as a bucket, or another host of the run.

    Commands print it without a traceback and exit with status 75. Repeat the call.
    """


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the choice nearest to `word`, or lists the choices."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}."
