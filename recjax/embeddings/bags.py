"""The ids that one feature holds for each sample of a batch."""

import dataclasses
from typing import Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from recjax.errors import InputError

Array = jax.Array | np.ndarray

NO_ID = -(2**31)
"""The int32 id that stands for no id: it reads nothing, counts in no mean and updates no row.

It is not -1, so that a -1 that escaped from a user's encoder is still an error.
"""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bags:
    """Several ids per sample, padded to one size.

    A bare `int32[batch]` or `int32[batch, bag]` array serves wherever `Bags` do, and means full
    bags without weights.

    Attributes:
        ids: `int32[batch, bag]`; on the host, also the `int64` keys of a hash table.
        lengths: `int32[batch]`, how many leading ids of each bag count. `None` means all.
        weights: `float32[batch, bag]`, one factor per id. `None` means 1.
    """

    ids: Array
    lengths: Array | None = None
    weights: Array | None = None

    @classmethod
    def from_jagged(
        cls,
        values: ArrayLike,
        lengths: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        bag_size: int | None = None,
    ) -> Self:
        """Builds bags, on the host, from all ids in one flat array.

        Args:
            values: Integer `[sum(lengths)]`, the ids of one sample after another.
            lengths: Integer `[batch]`; 0 is an empty bag.
            weights: `[sum(lengths)]`, aligned with `values`.
            bag_size: The size to pad to; by default the longest bag. Give it in a training loop,
                because every new size compiles the step again.
        """
        try:
            values, lengths = np.asarray(values), np.asarray(lengths)
        except ValueError as error:
            raise InputError("from_jagged takes all ids in one flat list, not lists.") from error
        if values.size == 0:
            values = values.astype(np.int32)
        if (lengths % 1).any():
            raise InputError(f"Bag lengths must be whole; got {lengths[lengths % 1 != 0][0]}.")
        if lengths.ndim != 1 or (lengths < 0).any() or values.shape != (lengths.sum(),):
            raise InputError(
                f"Bag lengths must be a vector of counts that add up to the number of values; got "
                f"lengths of shape {lengths.shape} and sum {lengths.sum()}, and values of shape "
                f"{values.shape}."
            )
        if weights is not None and np.shape(weights) != values.shape:
            raise InputError(f"Got {np.size(weights)} weights for {values.size} ids.")
        longest = int(lengths.max(initial=1))
        if bag_size is not None and longest > bag_size:
            raise InputError(
                f"Sample {lengths.argmax()} has {longest} ids, but bag_size is {bag_size}. "
                "Raise bag_size: ids are never dropped."
            )
        present = filled_places(lengths, bag_size or longest)

        def pad(flat: np.ndarray) -> np.ndarray:
            padded = np.zeros(present.shape, flat.dtype)
            padded[present] = flat
            return padded

        padded_weights = None if weights is None else pad(np.asarray(weights, np.float32))
        return cls(pad(values), lengths.astype(np.int32), padded_weights)


def filled_places(lengths: ArrayLike, bag_size: int) -> np.ndarray:
    """Returns `bool[batch, bag_size]` on the host, true where a bag of that length has an id."""
    column: np.ndarray = np.reshape(lengths, (-1, 1))
    return np.arange(bag_size) < column


def without_padding(ids: Array | Bags) -> np.ndarray:
    """Returns the ids of one sample after another, on the host."""
    bags = as_bags(ids)
    values: np.ndarray = np.asarray(bags.ids)
    if bags.lengths is None:
        return values.ravel()
    return values[filled_places(bags.lengths, values.shape[1])]


def as_bags(ids: Array | Bags) -> Bags:
    """Returns `ids` as `Bags` whose arrays have a bag axis."""
    bags = ids if isinstance(ids, Bags) else Bags(ids)
    values = _as_array(bags.ids)
    lengths, weights = (None if x is None else _as_array(x) for x in (bags.lengths, bags.weights))
    if values.ndim == 1:
        values, weights = values[:, None], None if weights is None else weights.reshape(-1, 1)
    return Bags(values, lengths, weights)


def _as_array(values: ArrayLike) -> Array:
    """Takes lists and pandas' columns too, though `jit` does not."""
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
    except (ValueError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            "Ids must be arrays. Convert lists with np.array before a compiled step, and bags of "
            "different lengths with recjax.Bags.from_jagged."
        ) from error
    if array.ndim == 0:
        raise InputError(f"Ids must be arrays with a row for each sample; got {values!r}.")
    return array
