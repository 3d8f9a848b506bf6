"""One step's samples."""

import dataclasses

import jax

from recjax.embeddings.bags import Array, Bags


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Samples as fixed-size arrays, padded at the end when there are too few.

    Attributes:
        dense: `float32[batch, num_dense]`.
        ids: Per feature, `int32[batch]`, `int32[batch, bag]` or `Bags`. Features that keep their
            raw keys are `int64` until a key map turns them into ids.
        labels: `float32[batch]`.
        mask: `bool[batch]`, false for padding. A padding row's ids are `NO_ID`; its keys, dense
            values and label are 0.
        targets: With several labels, `float32[batch]` of each by name. `labels` is the first.
        weights: `float32[batch]` by label, where rows have weights or may lack that label, which
            then weighs 0. A label that is not here weighs 1 in every row.
        groups: `int64[batch]` keys of the group column, if there is one. They stay on the host.
        shared: Arrays that have no batch axis and are the same on every host, such as negatives.
    """

    dense: Array
    ids: dict[str, Array | Bags]
    labels: Array
    mask: Array
    _: dataclasses.KW_ONLY
    targets: dict[str, Array] = dataclasses.field(default_factory=dict)
    weights: dict[str, Array] = dataclasses.field(default_factory=dict)
    groups: Array | None = None
    shared: dict[str, Array] = dataclasses.field(default_factory=dict)
