"""What a user can ask of the planner."""

import contextlib
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast, get_args

from recjax.errors import InputError, suggest
from recjax.sharding.plan import TableShape, WireDtype

Strategy = Literal["auto", "replicated", "round_robin", "uniform", "hybrid", "column"]
ExchangeChoice = Literal["auto", "pooled", "rows"]
Positions = tuple[tuple[int, ...], ...]
Request = Literal["replicated", "row_wise"] | tuple[int, ...] | Positions


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardingConfig:
    """How to place tables. It changes speed and memory, never results, except for `wire_dtype`.

    Attributes:
        strategy: For the tables that are not placed by hand.
        model_parallel: The size of the `model` axis; all devices by default.
        exchange: For all sharded tables, or `auto` to choose for each.
        wire_dtype: `bfloat16` halves the vectors and gradients that are sent, and rounds them.
        placements: By table name: `"replicated"`, `"row_wise"`, the positions that share its
            rows, or a list of such positions for each column piece.
        shard_matrix: As in HugeCTR: for each position, the tables that it holds.
        shard_strategy: As in HugeCTR: pairs of `"mp"` (sharded) or `"dp"` (replicated) and tables.
    """

    strategy: Strategy = "auto"
    model_parallel: int | None = None
    exchange: ExchangeChoice = "auto"
    wire_dtype: WireDtype = "float32"
    placements: Mapping[str, Request] = dataclasses.field(default_factory=dict, hash=False)
    shard_matrix: tuple[tuple[str, ...], ...] = ()
    shard_strategy: tuple[tuple[Literal["mp", "dp"], tuple[str, ...]], ...] = ()

    def __post_init__(self) -> None:
        for name, kind in (
            ("strategy", Strategy),
            ("exchange", ExchangeChoice),
            ("wire_dtype", WireDtype),
        ):
            if (value := getattr(self, name)) not in get_args(kind):
                raise InputError(
                    f"Unknown sharding {name} {value!r}. {suggest(value, get_args(kind))}"
                )


def requested_positions(
    config: ShardingConfig, tables: Sequence[TableShape], model_size: int
) -> dict[str, Positions]:
    """Returns the positions of the tables that `config` places by hand, checked."""
    requests = dict(config.placements)
    for name, request in _matrix_requests(config, model_size).items():
        if name in requests:
            raise InputError(f"Table {name!r} is in both placements and shard_matrix; keep one.")
        requests[name] = request
    by_name = {table.name: table for table in tables}
    for name in requests:
        if name not in by_name:
            raise InputError(f"There is no table {name!r} to place. {suggest(name, by_name)}")
    return {name: _positions(by_name[name], requests[name], model_size) for name in requests}


def _positions(table: TableShape, request: Request, model_size: int) -> Positions:
    if isinstance(request, str) and request in ("replicated", "row_wise"):
        return () if request == "replicated" else (tuple(range(model_size)),)
    pieces, axis = _pieces(request), set(range(model_size))
    if not pieces or not all(0 < len(piece) == len(axis.intersection(piece)) for piece in pieces):
        raise InputError(
            f"Table {table.name!r} is placed on {request!r}. Give 'replicated', 'row_wise', or a "
            f"list of distinct positions on the model axis, from 0 to {model_size - 1}."
        )
    if len(pieces) > 1 and not table.splittable:
        raise InputError(
            f"Table {table.name!r} cannot be split by column: its optimizer works on whole rows."
        )
    if len(pieces) > table.width:
        raise InputError(
            f"Table {table.name!r} has {table.width} column(s), too few for {len(pieces)} pieces."
        )
    return pieces


def _pieces(request: Request) -> Positions:
    """Returns no piece for what is neither a list of integers nor a list of such lists."""
    for candidate in ((request,), request):
        with contextlib.suppress(TypeError):
            return tuple(tuple(map(operator.index, piece)) for piece in cast(Any, candidate))
    return ()


def _matrix_requests(config: ShardingConfig, model_size: int) -> dict[str, Request]:
    if not config.shard_matrix and not config.shard_strategy:
        return {}
    if len(config.shard_matrix) != model_size:
        raise InputError(
            f"shard_matrix has {len(config.shard_matrix)} row(s), but needs one for each of the "
            f"{model_size} position(s) on the model axis."
        )
    requests: dict[str, Request] = {}
    for kind, names in config.shard_strategy:
        if kind not in ("mp", "dp"):
            raise InputError(f"shard_strategy takes 'mp' (sharded) or 'dp'; got {kind!r}.")
        for name in names:
            positions = tuple(i for i, row in enumerate(config.shard_matrix) if name in row)
            if name in requests:
                raise InputError(f"Table {name!r} is in shard_strategy twice.")
            if kind == "dp" and len(positions) < model_size:
                raise InputError(f"Table {name!r} is 'dp', so every row of shard_matrix needs it.")
            if not positions:
                raise InputError(f"Table {name!r} is in shard_strategy but not in shard_matrix.")
            requests[name] = "replicated" if kind == "dp" else positions
    for row in config.shard_matrix:
        for name in row:
            if name not in requests:
                raise InputError(f"Table {name!r} is in shard_matrix but not in shard_strategy.")
    return requests
