"""Turns Arrow columns of any type, nested ones too, into the few types that a chunk holds."""

import decimal
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recjax.data.conversion.values import TEXT, is_numeric
from recjax.data.sources import lists
from recjax.data.sources.chunk import Chunk, File, Request, by_row, warn_once
from recjax.errors import InputError

Steps = tuple[str, ...]
"""A column's name, and then those of the struct fields that lead to a value."""

_SPARK_VECTOR = "size", "indices", "values"
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def select(
    fields: Iterable[pa.Field], request: Request, where: str, elsewhere: Iterable[str] = ()
) -> dict[str, Steps]:
    """Finds the wanted columns, which may be fields of structs, named like `user.id`."""
    fields = list(fields)
    found: list[tuple[str, Steps]] = [(field.name, (field.name,)) for field in fields]
    outermost = {name for name, _ in found}
    for field in fields:
        for steps in _nested(field.type, (field.name,)):
            # BigQuery wraps the items of a repeated column in two further fields.
            for name in dict.fromkeys([full := ".".join(steps), full.replace(".list.element", "")]):
                if name not in outermost:
                    found.append((name, steps))
    positions = request.match([name for name, _ in found], where, tuple(elsewhere))
    return {name: found[position][1] for name, position in positions.items()}


def extract(
    column: Callable[[str], pa.Array], selected: Mapping[str, Steps], request: Request
) -> dict[str, pa.Array]:
    """Returns the selected columns, given a function from a name to a whole column."""
    result: dict[str, pa.Array] = {}
    for name, (first, *steps) in selected.items():
        if request.keep_all and steps and any(name.startswith(f"{other}.") for other in result):
            continue
        array = _whole(column(first))
        try:
            for step in steps:
                array = _field(array, step)
            result[name] = normalize(array, name, request.schema.key_rules)
        except InputError as error:
            if not request.keep_all:
                raise
            if not any(other.startswith(f"{name}.") for other in selected):
                warn_once(f"{error} It is left out.")
    return result


def of_batches(
    batches: Iterable[pa.RecordBatch],
    selected: Mapping[str, Steps],
    file: File,
    request: Request,
    first_row: int = 0,
) -> Iterator[Chunk]:
    """Yields a chunk for each batch of a file."""
    constants = request.constants(file, selected)
    for rows in batches:
        columns = extract(rows.column, selected, request)
        columns |= {k: pa.repeat(pa.scalar(v, TEXT), len(rows)) for k, v in constants.items()}
        yield Chunk(lists.unpack(columns, request), by_row(str(file.path), first_row))
        first_row += len(rows)


def normalize(array: pa.Array | pa.ChunkedArray, name: str, rules: int) -> pa.Array:
    """Returns the column `name` as numbers, `TEXT`, or a large list of either or of pairs.

    Args:
        rules: The schema's `key_rules`.
    """
    array = _whole(array)
    kind = array.type
    if kind == TEXT or is_numeric(array):
        return array
    try:
        if pa.types.is_dictionary(kind):
            return normalize(array.dictionary.take(array.indices), name, rules)
        if isinstance(kind, pa.BaseExtensionType):
            if kind.extension_name == "arrow.uuid":
                return _spell(array.storage, lambda data: str(uuid.UUID(bytes=data)))
            return normalize(array.storage, name, rules)
        if pa.types.is_struct(kind):
            return _from_struct(array, name, rules)
        if _is_list(kind):
            return _from_list(array, name, rules)
        if rules > 1 and pa.types.is_duration(kind):
            return pc.divide(
                array.cast(pa.int64()).cast(pa.float64(), safe=False), _PER_SECOND[kind.unit]
            )
        if rules > 1 and pa.types.is_decimal(kind):
            return _from_decimals(array)
        return _from_bytes(array) if "binary" in str(kind) else array.cast(TEXT)
    except pa.ArrowException as error:
        raise InputError(
            f"Column {name!r} of type {kind} is not numbers, text or lists of them: {error}"
        ) from error


def spell_decimal(value: decimal.Decimal) -> str:
    """Spells a decimal without needless zeros, so that a large one is not taken for a float."""
    text = f"{value:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def spell_bytes(value: bytes) -> str:
    return value.decode(errors="backslashreplace")


def _whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and (pa.types.is_map(kind) or hasattr(kind, "value_type"))


def _nested(kind: pa.DataType, steps: Steps) -> Iterator[Steps]:
    if pa.types.is_struct(kind):
        for field in kind:
            yield (*steps, field.name)
            yield from _nested(field.type, (*steps, field.name))
    elif _is_list(kind) and not pa.types.is_map(kind):
        yield from _nested(kind.value_type, steps)


def _field(array: pa.Array, name: str) -> pa.Array:
    """Returns a field of structs, or of each struct in lists."""
    if _is_list(array.type):
        return lists.with_items(array, _field(array.flatten(), name))
    return pc.struct_field(array, [array.type.get_field_index(name)])


def _from_struct(array: pa.Array, name: str, rules: int) -> pa.Array:
    names = [field.name for field in array.type]
    if len(names) == 1:
        return normalize(_field(array, names[0]), name, rules)
    if set(names) == {*_SPARK_VECTOR, "type"}:
        return _from_spark_vectors(array)
    raise InputError(
        f"Column {name!r} is a struct. Name its fields, such as '{name}.{(names or ['id'])[0]}'."
    )


def _from_list(array: pa.Array, name: str, rules: int) -> pa.Array:
    if pa.types.is_map(array.type):
        array = pa.ListArray.from_arrays(array.offsets, array.values)
    items = array.flatten()
    is_flat = items.type in (TEXT, pa.string()) or is_numeric(items)
    if is_flat and isinstance(array, pa.ListArray | pa.LargeListArray):
        return array.cast(pa.large_list(items.type if is_numeric(items) else TEXT))
    if pa.types.is_struct(items.type) and [field.name for field in items.type] == lists.PAIR:
        parts = [normalize(part, name, rules) for part in items.flatten()]
        items = pa.StructArray.from_arrays(parts, lists.PAIR)
    else:
        parts = [items := normalize(items, name, rules)]
    if any(pa.types.is_nested(part.type) for part in parts):
        raise InputError(f"Column {name!r} holds lists within lists. Give a flat list a row.")
    return lists.with_items(array, items)


def _from_spark_vectors(array: pa.Array) -> pa.Array:
    """Spark stores each vector whole, or as its size and the entries that are not 0."""
    sizes, indices, entries = (_field(array, name) for name in _SPARK_VECTOR)
    counts = lists.lengths(entries)
    sizes = np.maximum(sizes.fill_null(0).to_numpy(), counts)
    offsets = np.append(0, sizes.cumsum())
    places = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    places[(lists.lengths(indices) > 0).repeat(counts)] = indices.flatten().to_numpy()
    values = np.zeros(offsets[-1])
    values[offsets[:-1].repeat(counts) + places] = entries.flatten().to_numpy()
    return pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null())


def _from_decimals(array: pa.Array) -> pa.Array:
    distinct = array.dictionary_encode()
    return _spell(distinct.dictionary, spell_decimal).take(distinct.indices)


def _from_bytes(array: pa.Array) -> pa.Array:
    try:
        return array.cast(TEXT)
    except pa.ArrowInvalid:  # Ids such as digests are bytes that are not text.
        return _spell(array, spell_bytes)


def _spell(array: pa.Array, spell: Callable) -> pa.Array:
    return pa.array([None if value is None else spell(value) for value in array.to_pylist()], TEXT)
