"""One export, loaded: its encoder, cache and compiled programs."""

import collections
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from recjax.embeddings.pooling import Ids
from recjax.errors import InputError
from recjax.serving import dense as dense_model
from recjax.serving import scoring
from recjax.serving.addresses import ABSENT, Addressed, Addresser
from recjax.serving.cache import Cache, GroupCache
from recjax.serving.deltas import Layers, changed_keys
from recjax.serving.encoder import Encoder, Samples
from recjax.serving.folder import Export, Function
from recjax.serving.programs import Programs, padded_size
from recjax.serving.retrieval import ItemIndex, ids_in
from recjax.serving.slots import ABSENT_SLOT


class OtherInputsError(InputError):
    """A version cannot stand in for the one that is served."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `Predictor` that hold for all its versions."""

    cache_fraction: float
    hit_rate_threshold: float | None
    max_batch_size: int
    timeout_s: float
    device: jax.Device

    def __post_init__(self) -> None:
        for name in ("cache_fraction", "hit_rate_threshold"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise InputError(f"{name} is a share from 0 to 1; got {value}.")
        for name in ("max_batch_size", "timeout_s"):
            if not 0 < (value := getattr(self, name)) < 2**31:
                raise InputError(f"{name} must be above 0 and finite; got {value}.")
        if not isinstance(self.max_batch_size, int):
            raise InputError(f"max_batch_size must be an int; got {self.max_batch_size!r}.")


class Version:
    """Scores encoded samples. Its store is closed when the last request lets go of it.

    Args:
        before: The version that this one follows, on the same store. If a chain of deltas links
            the two, they share their cache, and whatever else is the same.
    """

    def __init__(
        self, export: Export, store: str, settings: Settings, before: "Version | None" = None
    ) -> None:
        self.export, contents, device = export, export.contents, settings.device
        self._max_batch_size, self._device = settings.max_batch_size, device
        self._items: ItemIndex | None = None
        self._items_lock = threading.Lock()
        before = before if before and before._can_share_with(export) else None
        self._weights = jax.device_put(list(dense_model.load_weights(export).values()), device)
        self._unread = {
            signature.name: [
                each.name for each in set(contents.inputs) - set(contents.inputs_of(signature))
            ]
            for signature in contents.signatures
        }
        if before:
            self.cache: Cache = before.cache
            self._layers = self.cache.load(export)
            self._addresser: Addresser = Addresser(
                export, self._layers[-1].changes, before._addresser.index
            )
        else:
            layers = Layers(store, settings.timeout_s, contents.dtype)
            self._layers = layers.load(export)
            self._addresser = Addresser(export, self._layers[-1].changes)
            parts = [
                GroupCache(group, settings.cache_fraction, self._max_batch_size, device)
                for group in self._addresser.groups
            ]
            self.cache = Cache(parts, layers, settings.hit_rate_threshold)
            self.cache.load(export)
        self.encoder: Encoder = Encoder(export, self._addresser, before.encoder if before else None)
        is_compiled = before and _programs_of(before.export) == _programs_of(export)
        self._programs: Programs = (
            before._programs if before and is_compiled else self._define(device)
        )

    @property
    def items(self) -> ItemIndex:
        """The catalogue with its vectors, which are computed on first use."""
        with self._items_lock:
            if self._items is None:
                self._items = self._embed_catalogue()
            return self._items

    def add_items(self, rows: Any) -> None:
        """See `Predictor.add_items`."""
        signature, schema = self.export.contents.signature("item"), self.items.schema
        transform = self.encoder.transform_for(signature, False)
        features = [feature.name for feature in transform.features]
        batch = transform.only(features, dense=True, join=False).encode(rows)
        vectors = self.score_all([(batch.dense, batch.ids)], signature)["vector"]
        with self._items_lock:
            assert self._items
            self._items = self._items.with_items(ids_in(rows, schema.catalogue[0]), vectors)

    def _embed_catalogue(self) -> ItemIndex:
        signatures, transform = self.export.contents.signatures, self.encoder.transform
        if not (
            transform and transform.catalogue and {"query", "item"} <= {s.name for s in signatures}
        ):
            raise InputError(
                f"{self.export.path} cannot find items. That takes a retrieval task, such as "
                "two_tower or next_item, trained on data with data.catalogue."
            )
        signature, catalogue = self.export.contents.signature("item"), transform.catalogue
        batch = self.encoder.transform_for(signature, False).encode(catalogue.rows)
        vectors = self.score_all([(batch.dense, batch.ids)], signature)["vector"]
        ids, own = np.array(catalogue.rows.column(0).to_pylist(), object), transform.has_id(batch)
        return ItemIndex(
            transform.schema, self._device, ids[own], catalogue.keys[own], vectors[own]
        )

    def take_over_from(self, before: "Version") -> None:
        """Replaces the cached rows of `before` by their successors, if the cache is shared.

        If `before` has searched its items, this embeds its own now.
        """
        if before._items and "item" in (each.name for each in self.export.contents.signatures):
            self._items = self._embed_catalogue()
        for table in self.export.contents.tables if self.cache is before.cache else ():
            keys = changed_keys(before._layers, self._layers, table.name)
            old, new = (each._addresser.rows_of(table.name, keys) for each in (before, self))
            self.cache.replace(table.dim, old, new)

    def _can_share_with(self, export: Export) -> bool:
        ours, theirs = self.export.contents, export.contents
        return (
            self.export.fingerprint != export.fingerprint  # That is done to open the store anew.
            and self.export.chain[0].fingerprint == export.chain[0].fingerprint
            and (ours.inputs, ours.lookups) == (theirs.inputs, theirs.lookups)
            and all(
                part.has_room_for(sum(t.size for t in theirs.tables if t.dim == part.group.dim))
                for part in self.cache.parts
            )
        )

    def _define(self, device: jax.Device) -> Programs:
        contents, parts = self.export.contents, self.cache.parts
        functions = {
            each.name: dense_model.load(self.export, each, self._weights)
            for each in contents.signatures
        }
        stacks = {
            each.name: dense_model.stacks_of(self.export, each) for each in contents.signatures
        }
        groups = [scoring.CachedGroup(part.group, part.layout, part.num_slots) for part in parts]
        num_lines = groups[-1].group.lines.stop
        constant = self._weights, [part.described for part in parts]

        def lower(key: tuple[str, int, bool]) -> jax.stages.Lowered:
            name, size, weighted = key
            signature = contents.signature(name)
            packing = _Packing(size, num_lines, len(signature.dense), weighted)

            def score(weights: list, arrays: list, packed: jax.Array) -> list:
                dense, *ids = packing.parts(packed)
                vectors, present = scoring.activations(
                    groups, stacks[name], device.platform, arrays, *ids
                )
                outputs = functions[name].call(
                    weights,
                    dense,
                    vectors,
                    [present[lookup] for lookup in signature.present],
                )
                return [jax.nn.sigmoid(*outputs)] if signature.gives_logit else outputs

            packed = jax.ShapeDtypeStruct((packing.length,), jnp.int32)
            return jax.jit(score).lower(*constant, packed)

        return Programs(lower)

    @property
    def compiled_sizes(self) -> list[int]:
        return sorted({size for _, size, _ in list(self._programs)})

    def check_replaces(self, old: "Version") -> None:
        """Raises `OtherInputsError` unless it takes and gives what `old` does."""
        mine, theirs = self._interface(), old._interface()
        if mine == theirs:
            return
        changes = [
            f"{verb} {', '.join(sorted(parts)[:8])}{', ...' * (len(parts) > 8)}"
            for verb, parts in (("adds", mine - theirs), ("lacks", theirs - mine))
            if parts
        ]
        raise OtherInputsError(
            f"{self.export.path} has other inputs or outputs than {old.export.path}, which is "
            f"being served: it {' and '.join(changes)}. Once the callers are ready for it, start "
            "a new server, or call publish with allow_other_inputs=True."
        )

    def _interface(self) -> set[str]:
        signatures = self.export.contents.signatures
        parts = {"raw rows" if self.encoder.transform else "encoded rows"}
        if len(signatures) > 1:
            parts.add(f"the default signature {signatures[0].name}")
        for signature in signatures:
            of = f" of {signature.name}" * (signature.name != "score")
            parts.update(f"the column {each}{of}" for each in self.encoder.columns(signature))
            parts.update(f"the output {each.name}{of}" for each in signature.outputs)
        return parts

    def compile(self, sizes: Iterable[int]) -> None:
        """Compiles all that requests of these sizes need."""
        weighted = any(each.weighted for each in self.export.contents.inputs)
        for size in map(int, sizes):
            for signature in self.export.contents.signatures:
                self._programs[signature.name, padded_size(size, self._max_batch_size), weighted]
            self.cache.compile(size)

    def score(
        self, samples: Iterable[Samples], signature: Function
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yields the outputs in order. The next part is prepared while the device runs one."""
        running: collections.deque[tuple[list[jax.Array], int, int]] = collections.deque()
        num_started = 0
        for outputs, count in self._start_all(samples, signature):
            running.append((outputs, count, num_started))
            num_started += count
            if len(running) > 1:
                yield _finish(signature, *running.popleft())
        if running:
            yield _finish(signature, *running.popleft())

    def score_all(self, samples: Iterable[Samples], signature: Function) -> dict[str, np.ndarray]:
        """Returns the outputs of all samples, in arrays that the caller may change."""
        parts = list(self.score(samples, signature)) or [
            {each.name: np.zeros((0, *each.shape), each.dtype) for each in signature.outputs}
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _start_all(
        self, samples: Iterable[Samples], signature: Function
    ) -> Iterator[tuple[list[jax.Array], int]]:
        largest, size = self._max_batch_size, 1
        for each in samples:
            whole = each if isinstance(each, Addressed) else self._address(*each, signature)
            for name, values in (("dense values", whole.dense.T), ("weights", whole.weights)):
                if values is not None and np.count_nonzero(np.isfinite(values)) < values.size:
                    row = np.isfinite(values).all(axis=0).argmin() + 1
                    raise InputError(f"The {name} of row {row} hold NaN or infinity.")
            for start in range(0, len(whole.dense), largest):
                count = min(len(whole.dense) - start, largest)
                # A request's short end takes the program that is already compiled for it.
                size = max(size, padded_size(count, largest))
                yield self._start(signature, whole, slice(start, start + count), size), count

    def _address(self, given: ArrayLike, ids: Ids, signature: Function) -> Addressed:
        names, num_dense = self.export.contents.dense, len(signature.dense)
        dense = np.asarray(given, np.float32)
        if dense.ndim == 2 and dense.shape[1] == len(names) != num_dense:
            dense = dense[:, np.isin(names, signature.dense)]
        if dense.ndim != 2 or dense.shape[1] != num_dense:
            raise InputError(
                f"The dense values must be [batch, {num_dense}]; got {list(dense.shape)}."
            )
        unread = self._unread[signature.name]
        return Addressed(dense, *self._addresser.rows(ids, len(dense), unread))

    def _start(
        self, signature: Function, whole: Addressed, part: slice, size: int
    ) -> list[jax.Array]:
        """Starts the program of `size` on some of the samples."""
        rows, count, weighted = (
            whole.rows[:, part],
            part.stop - part.start,
            whole.weights is not None,
        )
        program = self._programs[signature.name, size, weighted]
        packing = _Packing(size, len(rows), whole.dense.shape[1], weighted)
        packed = np.zeros(packing.length, np.int32)  # New each time: a device may read it later.
        dense, slots, weights = packing.parts(packed)
        dense[:count] = whole.dense[part]
        if count < size:
            slots[:, count:] = ABSENT_SLOT
        if whole.weights is not None:
            weights[:, :count] = whole.weights[:, part]
        # The cache is asked once for a row that samples share, so it counts as one use.
        shared: list[tuple[np.ndarray, int, int]] = []
        for lines, first, last in whole.shared:
            first, last = max(first - part.start, 0), min(last - part.start, count)
            if first + 1 < last:
                rows = rows if shared else rows.copy()
                rows[lines, first + 1 : last] = ABSENT
                shared.append((lines, first, last))

        def start(arrays: list[jax.Array], found: np.ndarray) -> list[jax.Array]:
            slots[:, :count] = found
            for lines, first, last in shared:
                slots[lines, first + 1 : last] = found[lines, first, None]
            return program(self._weights, arrays, packed)

        return self.cache.run(rows, start, self._layers)


class _Packing(NamedTuple):
    """A batch as one `int32` vector, since each argument costs a transfer to the device."""

    size: int
    num_lines: int
    num_dense: int
    weighted: bool

    @property
    def length(self) -> int:
        return self.size * (self.num_dense + self.num_lines * (1 + self.weighted))

    def parts(self, packed: Any) -> tuple[Any, Any, Any]:
        """Returns views of the dense values, the slots and any weights, on the host or a device."""
        size, num_lines, num_dense, weighted = self
        first, last = size * num_dense, size * (num_dense + num_lines)
        return (
            packed[:first].view(np.float32).reshape(size, num_dense),
            packed[first:last].reshape(num_lines, size),
            packed[last:].view(np.float32).reshape(num_lines, size) if weighted else None,
        )


def _programs_of(export: Export) -> list[object]:
    """Returns what the compiled programs depend on, beside the cache."""
    contents = export.contents
    return [contents.dense, *((each, contents.files[each.file]) for each in contents.signatures)]


def _finish(
    signature: Function, results: list[jax.Array], count: int, num_before: int
) -> dict[str, np.ndarray]:
    outputs = {}
    for output, result in zip(signature.outputs, results, strict=True):
        values = outputs[output.name] = np.asarray(result)[:count]
        if np.count_nonzero(bad := np.isnan(values)):
            raise InputError(
                f"The score of row {num_before + np.argwhere(bad)[0, 0] + 1} is NaN: its dense "
                "values or weights are too large for the model."
            )
    return outputs
