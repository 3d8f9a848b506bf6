"""What a run remembers of the runs that it continues."""

import dataclasses
from typing import Any

Figures = dict[str, int | float | None]


@dataclasses.dataclass(frozen=True)
class Change:
    """What the new data did to one feature's vocabulary.

    Attributes:
        unseen: The share of the scored rows' values that the parent had no id for.
    """

    gained: int
    expired: int
    unseen: float | None


@dataclasses.dataclass(frozen=True)
class Link:
    """The start of one run from its parent.

    Attributes:
        parent: The parent's work folder.
        step: The parent's checkpoint, and so where this run began.
        parent_data: The fingerprint of the parent's rows.
        train_rows: Of the new data.
        held_out: The parent's metrics on its own held-out rows, if that step was evaluated.
        next_day: The parent's metrics on the new data, with their `eval_rows`.
        total: Over all vocabularies; `None` if there is none.
        features: By feature. Only a chain's last link keeps them.
    """

    parent: str
    step: int
    parent_data: str | None
    train_rows: int
    held_out: Figures
    next_day: Figures
    total: Change | None
    features: dict[str, Change]


_MAX_LINKS = 400


def extended(chain: tuple[Link, ...], link: Link) -> tuple[Link, ...]:
    """Adds a link. Every checkpoint holds the chain, so the oldest links go in the end."""
    return *(dataclasses.replace(each, features={}) for each in chain[1 - _MAX_LINKS :]), link


def outcome(chain: tuple[Link, ...]) -> dict[str, Any]:
    """Returns what `result.json` says of a continued run."""
    if not chain:
        return {}
    link = chain[-1]
    return {"continued_from": link.parent, "first_step": link.step, "next_day": link.next_day}
