"""Encoded rows on disk: Parquet that HugeCTR can read too, with a row group per block."""

import functools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recjax.data.block import Block, Layout
from recjax.data.fitted.transform import Transform
from recjax.data.sources import parquet
from recjax.errors import InputError
from recjax.storage import Path, commit_file


class Checksums(NamedTuple):
    """Of a block's values: `crc` goes into the fingerprint, and `quick` is checked on reading."""

    crc: int
    quick: int


def crc(block: Block) -> int:
    return zlib.crc32(block.keys, zlib.crc32(block.ints, zlib.crc32(block.floats)))


def quick_checksum(block: Block) -> int:
    """Returns the CRC of the sum of each line, which costs an eighth of the whole block's CRC."""
    sums = [matrix.view(f"u{matrix.itemsize}").sum(1, f"u{matrix.itemsize}") for matrix in block]
    return zlib.crc32(b"".join(each.tobytes() for each in sums))


def file_name(number: int) -> str:
    return f"part-{number:05d}.parquet"


def write_file(path: Path, blocks: Iterable[Block], transform: Transform) -> list[Checksums]:
    """Writes one file, with a row group for each block."""
    layout, checksums = transform.layout, []
    schema = _to_table(layout.zeros(0), transform).schema
    # Ids are shuffled, so a dictionary or compression would halve the size at twice the time.
    options = {"use_dictionary": False, "compression": "none", "write_statistics": False}
    with (
        commit_file(path, tidy=False) as file,
        pq.ParquetWriter(file, schema, write_batch_size=layout.block_rows, **options) as writer,
    ):
        for block in blocks:
            writer.write_table(_to_table(block, transform))
            checksums.append(Checksums(crc(block), quick_checksum(block)))
    return checksums


def write_listing(folder: Path, sizes: Sequence[int], transform: Transform) -> None:
    """Writes HugeCTR's two files about a folder whose files have `sizes` rows."""
    names = [file_name(number) for number in range(len(sizes))]
    lines = [str(len(names)), *(str(folder / name) for name in names)]
    (folder / "_file_list.txt").write_text("\n".join(lines) + "\n")
    columns = _to_table(transform.layout.zeros(0), transform).column_names
    roles = [{"col_name": name, "index": index} for index, name in enumerate(columns)]
    first_feature = 1 + transform.num_dense
    metadata = {
        "file_stats": [{"file_name": f, "num_rows": n} for f, n in zip(names, sizes, strict=True)],
        "labels": [role for role in roles if role["col_name"] in transform.layout.targets],
        "conts": roles[1:first_feature],
        "cats": roles[first_feature : first_feature + len(transform.features)],
    }
    (folder / "_metadata.json").write_text(json.dumps(metadata))


def block_reader(
    folder: Path, layout: Layout, num_rows: int, file_rows: int, checksums: Sequence[int] | None
) -> Callable[[int], Block]:
    """Returns a reader of a folder's blocks. Each file but the last has `file_rows` rows."""
    num_columns = 1 + layout.num_dense + sum(1 + feature.weighted for feature in layout.features)
    num_columns += len(_last_columns(layout.zeros(0), layout))

    @functools.lru_cache(maxsize=256)
    def footer(path: str) -> pq.FileMetaData:
        with parquet.open_file(path) as file:
            return file.metadata

    def read_block(number: int) -> Block:
        file_number, group = divmod(number, file_rows // layout.block_rows)
        path = str(folder / file_name(file_number))
        try:
            block = decode(path, number, file_number, group)
        except InputError:
            raise
        except (ValueError, IndexError, TypeError, AttributeError, pa.ArrowException) as error:
            raise _damaged(path) from error
        if checksums and quick_checksum(block) != checksums[number]:
            raise _damaged(path)
        return block

    def decode(path: str, number: int, file_number: int, group: int) -> Block:
        metadata, size = footer(path), min(layout.block_rows, num_rows - number * layout.block_rows)
        file_size = min(file_rows, num_rows - file_number * file_rows)
        if (
            (metadata.num_rows, metadata.num_columns) != (file_size, num_columns)
            or metadata.num_row_groups != -(-file_size // layout.block_rows)
            or metadata.row_group(group).num_rows != size
        ):
            raise InputError(f"{path} is not the file that was written. Preprocess again.")
        columns = parquet.read_plain_columns(path, metadata.row_group(group))
        if columns is None:
            with parquet.open_file(path, metadata) as file:
                table = file.read_row_group(group, use_threads=False)
            columns = [column.combine_chunks() for column in table.columns]
        return _from_columns(iter(columns), layout, size)

    return read_block


def _damaged(path: str) -> InputError:
    return InputError(
        f"{path} is damaged: its rows are not those that were written. Copy or preprocess the "
        "data again; in a work folder, remove data/."
    )


def _last_columns(block: Block, layout: Layout) -> dict[str, np.ndarray]:
    """Returns views of the further labels, the labels' weights and the group."""
    columns = {name: block.floats[line] for name, line in layout.targets.items() if line}
    columns |= {f"{name}:weight": block.floats[line] for name, line in layout.weights.items()}
    return columns if layout.group is None else columns | {":group": block.keys[layout.group]}


def _to_table(block: Block, transform: Transform) -> pa.Table:
    names = [transform.schema.labels[0].name, *(column.name for column in transform.schema.dense)]
    columns, weights = dict(zip(names, block.floats, strict=False)), {}
    for slot in transform.layout.slots:
        name, ids = slot.feature.name, slot.of(block)
        if slot.lengths is None:
            columns[name] = ids[0].astype(np.int64)
            continue
        present = slot.present(block).T
        offsets = np.append(0, block.ints[slot.lengths].cumsum()).astype(np.int32)
        columns[name] = pa.ListArray.from_arrays(offsets, ids.T[present].astype(np.int64))
        if slot.weights is not None:
            values = block.floats[slot.weights].T[present]
            weights[f"{name}:weights"] = pa.ListArray.from_arrays(offsets, values)
    columns |= weights | _last_columns(block, transform.layout)
    arrays = [pa.array(column) for column in columns.values()]
    fields = zip(columns, arrays, strict=True)
    schema = pa.schema(pa.field(name, array.type, nullable=False) for name, array in fields)
    return pa.Table.from_arrays(arrays, schema=schema)


def _from_columns(columns: Iterator[Any], layout: Layout, num_rows: int) -> Block:
    block = layout.zeros(num_rows)
    for line in block.floats[: 1 + layout.num_dense]:
        line[...] = np.asarray(next(columns))
    for slot in layout.slots:
        if slot.lengths is None:
            slot.of(block)[0] = np.asarray(next(columns))
        else:
            bags = next(columns)
            block.ints[slot.lengths] = bags.value_lengths().to_numpy()
            slot.of(block).T[slot.present(block).T] = bags.flatten().to_numpy()
    for slot in layout.slots:
        if slot.weights is not None:
            weights = next(columns).flatten().to_numpy()
            block.floats[slot.weights].T[slot.present(block).T] = weights
    for line in _last_columns(block, layout).values():
        line[...] = np.asarray(next(columns))
    return block
