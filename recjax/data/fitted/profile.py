"""What preprocessing saw in each column."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ColumnProfile:
    """One dense column or feature.

    Attributes:
        missing: The share of rows without a value; for a side table's column, of that table's rows.
        distinct: Its values in the training rows, or those of its shared vocabulary. `None` for a
            column of vectors.
        distinct_is_exact: Otherwise only the first rows were counted, and there may be more.
        unseen: The share of held-out values that training did not see, or saw too rarely to keep.
            `None` for a dense column, without held-out values, and if `distinct` is not exact.
    """

    name: str
    missing: float
    distinct: int | None
    distinct_is_exact: bool
    unseen: float | None


@dataclasses.dataclass(frozen=True)
class Profile:
    """The dense columns and then the features.

    Attributes:
        unmatched: For each side table, the rows of the log whose key it lacks.
    """

    columns: tuple[ColumnProfile, ...]
    unmatched: dict[str, int]
