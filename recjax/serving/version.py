"""One export, loaded: its encoder, cache and compiled programs."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from recjax.embeddings.pooling import Ids
from recjax.errors import InputError
from recjax.serving import dense as dense_model
from recjax.serving import scoring
from recjax.serving.addresses import Addresser
from recjax.serving.cache import Cache, GroupCache
from recjax.serving.deltas import Layers, changed_keys
from recjax.serving.encoder import Encoder
from recjax.serving.folder import Export, Function
from recjax.serving.programs import Programs, padded_size
from recjax.serving.slots import ABSENT_SLOT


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
        self._max_batch_size = settings.max_batch_size
        before = before if before and before._can_share_with(export) else None
        self._weights = jax.device_put(list(dense_model.load_weights(export).values()), device)
        self._unread = {
            signature.name: [
                each.name for each in set(contents.inputs) - set(contents.inputs_of(signature))
            ]
            for signature in contents.signatures
        }
        self.encoder: Encoder = Encoder(export, before.encoder if before else None)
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
        is_compiled = before and _programs_of(before.export) == _programs_of(export)
        self._programs: Programs = (
            before._programs if before and is_compiled else self._define(device)
        )

    def take_over_from(self, before: "Version") -> None:
        """Replaces the cached rows of `before` by their successors, if the cache is shared."""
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
        groups = [scoring.CachedGroup(part.group, part.layout, part.num_slots) for part in parts]
        num_lines = groups[-1].group.lines.stop
        constant = self._weights, [part.described for part in parts]

        def lower(key: tuple[str, int, bool]) -> jax.stages.Lowered:
            name, size, weighted = key
            signature = contents.signature(name)
            num_dense = len(contents.dense) if signature.dense else 0

            def score(weights: list, arrays: list, dense: jax.Array, *ids: jax.Array) -> list:
                vectors, present = scoring.activations(groups, device.platform, arrays, *ids)
                outputs = functions[name].call(
                    weights,
                    dense,
                    [vectors[lookup] for lookup in signature.lookups],
                    [present[lookup] for lookup in signature.present],
                )
                return [jax.nn.sigmoid(*outputs)] if signature.gives_logit else outputs

            return jax.jit(score).lower(
                *constant,
                jax.ShapeDtypeStruct((size, num_dense), jnp.float32),
                jax.ShapeDtypeStruct((num_lines, size), jnp.int32),
                jax.ShapeDtypeStruct((num_lines, size), jnp.float32) if weighted else None,
            )

        return Programs(lower)

    @property
    def compiled_sizes(self) -> list[int]:
        return sorted({size for _, size, _ in list(self._programs)})

    def compile(self, sizes: Iterable[int]) -> None:
        """Compiles all that requests of these sizes need."""
        weighted = any(each.weighted for each in self.export.contents.inputs)
        for size in map(int, sizes):
            for signature in self.export.contents.signatures:
                self._programs[signature.name, padded_size(size, self._max_batch_size), weighted]
            self.cache.compile(size)

    def score(
        self, samples: Iterable[tuple[ArrayLike, Ids]], signature: Function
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

    def _start_all(
        self, samples: Iterable[tuple[ArrayLike, Ids]], signature: Function
    ) -> Iterator[tuple[list[jax.Array], int]]:
        largest, size = self._max_batch_size, 1
        num_dense = len(self.export.contents.dense) if signature.dense else 0
        for given, ids in samples:
            dense = np.asarray(given, np.float32)
            if dense.ndim == 2 and not signature.dense:
                dense = dense[:, :0]
            if dense.ndim != 2 or dense.shape[1] != num_dense:
                raise InputError(
                    f"The dense values must be [batch, {num_dense}]; got {list(dense.shape)}."
                )
            rows, weights = self._addresser.rows(ids, len(dense), self._unread[signature.name])
            for name, values in (("dense values", dense.T), ("weights", weights)):
                if values is not None and not (finite := np.isfinite(values)).all():
                    row = finite.all(axis=0).argmin() + 1
                    raise InputError(f"The {name} of row {row} hold NaN or infinity.")
            for start in range(0, len(dense), largest):
                part, count = slice(start, start + largest), min(len(dense) - start, largest)
                # A request's short end takes the program that is already compiled for it.
                size = max(size, padded_size(count, largest))
                call = functools.partial(
                    self._start,
                    self._programs[signature.name, size, weights is not None],
                    _padded(dense[part].T, size, 0).T,
                    None if weights is None else _padded(weights[:, part], size, 0),
                )
                yield self.cache.run(rows[:, part], call, self._layers), count

    def _start(
        self,
        program: jax.stages.Compiled,
        dense: np.ndarray,
        weights: np.ndarray | None,
        arrays: list[jax.Array],
        slots: np.ndarray,
    ) -> list[jax.Array]:
        if slots.shape[1] < len(dense):
            slots = _padded(slots, len(dense), ABSENT_SLOT)
        return program(self._weights, arrays, dense, slots, weights)


def _programs_of(export: Export) -> list[object]:
    """Returns what the compiled programs depend on, beside the cache."""
    contents = export.contents
    return [contents.dense, *((each, contents.files[each.file]) for each in contents.signatures)]


def _padded(matrix: np.ndarray, num_columns: int, value: int) -> np.ndarray:
    """Returns a private copy, since a device may read an argument's memory later."""
    padded = np.empty_like(matrix, shape=(len(matrix), num_columns))
    padded[:, : matrix.shape[1]] = matrix
    padded[:, matrix.shape[1] :] = value
    return padded


def _finish(
    signature: Function, results: list[jax.Array], count: int, num_before: int
) -> dict[str, np.ndarray]:
    outputs = {}
    for output, result in zip(signature.outputs, results, strict=True):
        values = outputs[output.name] = np.asarray(result)[:count]
        if (bad := np.isnan(values)).any():
            raise InputError(
                f"The score of row {num_before + np.argwhere(bad)[0, 0] + 1} is NaN: its dense "
                "values or weights are too large for the model."
            )
    return outputs
