"""Where each table lives: a frozen value, made before any memory is taken."""

import dataclasses
import functools
from typing import Literal, Self

import pydantic

from recjax.display import format_bytes, html_table
from recjax.errors import InputError
from recjax.sharding.hardware import Hardware

ExchangeName = Literal["replicated", "pooled", "rows"]
WireDtype = Literal["float32", "bfloat16"]
TableDtype = Literal["float32", "bfloat16"]

_HEADER = ("Table", "Shape", "Size", "Placement", "Positions", "Exchange", "Reason")


@dataclasses.dataclass(frozen=True)
class TableShape:
    """All that sharding knows of a table.

    Attributes:
        bytes_per_row: As stored, with padding and optimizer state.
        bag_sizes: The ids per sample behind each vector that the table gives a sample.
        group: Only tables of one group, which is to say of one optimizer and dtype, can be stacked.
        splittable: Whether its columns can be updated apart.
        members: For a pool of slots, the hash or offloaded tables that share it.
        cache_fraction: The share of its members' rows that a pool holds; the hosts hold all.
        dtype: Of its rows.
    """

    name: str
    num_rows: int
    width: int
    bytes_per_row: int
    bag_sizes: tuple[int, ...] = (1,)
    group: int = 0
    splittable: bool = True
    members: tuple[str, ...] = ()
    cache_fraction: float = 1.0
    dtype: TableDtype = "float32"

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.bytes_per_row

    @property
    def ids_per_sample(self) -> int:
        return sum(self.bag_sizes)


@dataclasses.dataclass(frozen=True)
class Placement:
    """A table's place along the `model` axis.

    Attributes:
        positions: For each of the table's column pieces, the positions that hold it, row `id` on
            `positions[id % len(positions)]`. Empty for a replicated table.
        exchange: How ids and vectors travel.
        reason: Why, in words.
    """

    table: TableShape
    positions: tuple[tuple[int, ...], ...]
    exchange: ExchangeName
    reason: str = ""

    @property
    def kind(self) -> str:
        if not self.positions:
            return "replicated"
        if len(self.positions) > 1:
            return "column-wise"
        return "table-wise" if len(self.positions[0]) == 1 else "row-wise"


@dataclasses.dataclass(frozen=True)
class Piece:
    """Columns `start:stop` of a table, as a stretch of rows in some shards of a stack.

    Row `id` is row `offsets[i] + id // len(positions)` of the shard at `positions[i]`, where `i`
    is `id % len(positions)`. A replicated stack has the one position 0.
    """

    table: TableShape
    start: int
    stop: int
    positions: tuple[int, ...]
    offsets: tuple[int, ...]

    @property
    def rows_per_shard(self) -> int:
        return -(-self.table.num_rows // len(self.positions))


@dataclasses.dataclass(frozen=True)
class Stack:
    """Pieces of one width, optimizer and exchange that share one array.

    Attributes:
        rows_per_shard: That of the fullest shard; all shards are padded to it.
    """

    exchange: ExchangeName
    width: int
    pieces: tuple[Piece, ...]
    rows_per_shard: int

    def __hash__(self) -> int:
        """Leaves the pieces out, since a static argument is hashed at each call of a program."""
        return hash((self.exchange, self.width, len(self.pieces), self.rows_per_shard))

    @property
    def dtype(self) -> TableDtype:
        return self.pieces[0].table.dtype

    @property
    def float32_bytes_per_row(self) -> int:
        """What a row and its state take while they are being updated."""
        return self.bytes_per_row + (2 * self.width if self.dtype == "bfloat16" else 0)

    @property
    def bytes_per_row(self) -> int:
        table = self.pieces[0].table
        return table.bytes_per_row * self.width // table.width


@dataclasses.dataclass(frozen=True)
class Plan:
    """The placement of every table on a `data_size` x `model_size` mesh.

    Attributes:
        batch_size: The global batch that it was chosen for; any other works too.
        wire_dtype: What vectors and their gradients are sent as.
        reserved_bytes: Memory per device that the dense model needs.
        microbatches: How many such batches make one update.
        clips: Whether the gradients are clipped. Like microbatches, that needs `RowGradients`.
    """

    hardware: Hardware
    data_size: int
    model_size: int
    batch_size: int
    placements: tuple[Placement, ...]
    wire_dtype: WireDtype = "float32"
    reserved_bytes: int = 0
    microbatches: int = 1
    clips: bool = False

    @property
    def has_row_gradients(self) -> bool:
        return self.clips or self.microbatches > 1

    @property
    def local_batch_size(self) -> int:
        return -(-self.batch_size // (self.data_size * self.model_size))

    @functools.cached_property
    def stacks(self) -> tuple[Stack, ...]:
        """The arrays that the tables are stored in."""
        pieces: dict[tuple[ExchangeName, int, int], list[Piece]] = {}
        filled: dict[tuple[ExchangeName, int, int], list[int]] = {}
        for placement in self.placements:
            table, all_positions = placement.table, placement.positions or ((0,),)
            for index, positions in enumerate(all_positions):
                start, stop = (table.width * i // len(all_positions) for i in (index, index + 1))
                key = placement.exchange, stop - start, table.group
                rows = filled.setdefault(key, [0] * self.model_size)
                piece = Piece(table, start, stop, positions, tuple(rows[p] for p in positions))
                pieces.setdefault(key, []).append(piece)
                rows_per_shard = piece.rows_per_shard
                for position in positions:
                    rows[position] += rows_per_shard
        return tuple(Stack(key[0], key[1], tuple(pieces[key]), max(filled[key])) for key in pieces)

    def to_json(self) -> str:
        return pydantic.TypeAdapter(type(self)).dump_json(self).decode()

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            return pydantic.TypeAdapter(cls).validate_json(text)
        except pydantic.ValidationError as error:
            raise InputError(f"This is not a sharding plan: {error}") from error

    def __str__(self) -> str:
        rows = [_HEADER, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join((self._title(), "", *lines))

    def _repr_html_(self) -> str:
        return html_table(self._title(), _HEADER, self._rows())

    def _title(self) -> str:
        mesh = f"data {self.data_size} x model {self.model_size}"
        return f"{self.hardware.name} as {mesh}, at a batch of {self.batch_size:,}"

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                placement.table.name,
                f"{placement.table.num_rows:,} x {placement.table.width}",
                format_bytes(placement.table.num_bytes),
                placement.kind,
                describe_positions(placement),
                placement.exchange if placement.positions else "",
                placement.reason,
            )
            for placement in self.placements
        ]


def describe_positions(placement: Placement) -> str:
    """Returns the positions that hold a table in short form, such as `0-3` or `0 | 2, 5`."""

    def describe(positions: tuple[int, ...]) -> str:
        low, high = min(positions), max(positions)
        if len(positions) > 2 and high - low + 1 == len(positions):
            return f"{low}-{high}"
        return ", ".join(map(str, positions))

    pieces = [describe(positions) for positions in placement.positions]
    return " | ".join(pieces if len(pieces) <= 4 else (*pieces[:2], "...", pieces[-1])) or "all"
