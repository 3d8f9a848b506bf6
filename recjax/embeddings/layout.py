"""How rows of one width lie in a device array."""

import dataclasses

import jax
import jax.numpy as jnp

from recjax.sharding.plan import TableDtype

LANES = 128
SUBLANES = 8


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """Plain `[rows, dim]` storage, or rows packed into lines of 128 lanes.

    The TPU compiler stores a narrower array transposed and copies all of it for one gather. So a
    packed row is padded to a power of two, or past 128 to a multiple of 128, and row `i` takes
    the `i % rows_per_line`-th stretch of line `i // rows_per_line`. Padding lanes are never read.

    Rows are read as `float32`, and rounded to the nearest `dtype` when they are packed or written.
    """

    dim: int
    packed: bool = False
    dtype: TableDtype = "float32"

    @property
    def bytes_per_row(self) -> int:
        return self.padded_dim * jnp.dtype(self.dtype).itemsize

    @property
    def in_float32(self) -> "RowLayout":
        return RowLayout(self.dim, self.packed)

    @property
    def padded_dim(self) -> int:
        if not self.packed:
            return self.dim
        if self.dim > LANES:
            return -(-self.dim // LANES) * LANES
        return 1 << (self.dim - 1).bit_length()

    @property
    def rows_per_line(self) -> int:
        return max(1, LANES // self.padded_dim) if self.packed else 1

    def stored_shape(self, num_rows: int) -> tuple[int, int]:
        """Returns the shape that holds `num_rows` rows; a packed one is whole 8 x 128 tiles."""
        if not self.packed:
            return num_rows, self.dim
        num_tiles = -(-num_rows // (self.rows_per_line * SUBLANES))
        return num_tiles * SUBLANES, self.rows_per_line * self.padded_dim

    def capacity(self, stored: jax.Array) -> int:
        """Returns the number of rows that `stored` has room for."""
        return stored.shape[0] * self.rows_per_line

    def pack(self, rows: jax.Array) -> jax.Array:
        """Returns `[n, dim]` rows in stored form."""
        shape = self.stored_shape(len(rows))
        padding = (0, shape[0] * self.rows_per_line - len(rows)), (0, self.padded_dim - self.dim)
        return jnp.pad(rows.astype(self.dtype), padding).reshape(shape)

    def unpack(self, stored: jax.Array) -> jax.Array:
        """Returns all of `stored` as `[capacity, dim]`."""
        return stored.reshape(-1, self.padded_dim)[:, : self.dim]

    def read(self, stored: jax.Array, ids: jax.Array) -> jax.Array:
        """Returns the rows `[n, dim]` at `int32[n]` ids; an id out of range reads zeros."""
        lines = stored.at[self._lines(stored, ids)].get(mode="fill", fill_value=0)
        lines = lines.astype(jnp.float32)
        if self.rows_per_line > 1:
            stretches = lines.reshape(len(ids), self.rows_per_line, self.padded_dim)
            lines = jnp.where(self._own_stretch(ids), stretches, 0).sum(axis=1)
        return lines[:, : self.dim]

    def add(
        self, stored: jax.Array, ids: jax.Array, rows: jax.Array, *, ascending: bool = False
    ) -> jax.Array:
        """Adds `[n, dim]` rows at `int32[n]` ids, which may repeat; those out of range do nothing.

        Args:
            ascending: Promises that the ids ascend, with any -1 last, which spares a TPU a sort.
        """
        lines = jnp.pad(rows.astype(self.dtype), ((0, 0), (0, self.padded_dim - self.dim)))
        if self.rows_per_line > 1:
            lines = jnp.where(self._own_stretch(ids), lines[:, None, :], 0).reshape(-1, LANES)
        places = stored.at[self._lines(stored, ids)]
        return places.add(lines, mode="drop", indices_are_sorted=ascending)

    def write(self, stored: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        """Sets the rows at distinct `int32[n]` ids exactly; those out of range do nothing.

        A packed value that is NaN or infinite cannot be overwritten: it becomes NaN.
        """
        if not self.packed:
            return stored.at[self._lines(stored, ids)].set(rows.astype(self.dtype), mode="drop")
        # Distinct rows can share a line, so setting whole lines would lose all but one of them.
        return self.add(self.add(stored, ids, -self.read(stored, ids)), ids, rows)

    def _lines(self, stored: jax.Array, ids: jax.Array) -> jax.Array:
        # JAX wraps a negative index around even in "drop" mode.
        return jnp.where(ids < 0, len(stored), ids // self.rows_per_line)

    def _own_stretch(self, ids: jax.Array) -> jax.Array:
        stretches = jnp.arange(self.rows_per_line, dtype=ids.dtype)
        return (ids[:, None] % self.rows_per_line == stretches[None, :])[:, :, None]
