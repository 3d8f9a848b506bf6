"""Tiles of rows for `pallas_gpu`, on Pallas's Mosaic GPU back end.

A program is 128 threads. Up to 32 neighbours share a row, and each moves 16 bytes at a time if the
width allows. A value is `[128, n]`: one line for each thread, with its `n` elements of the row.
Mosaic's own loads give all threads one base address, so the loads and stores here, where each
thread has its own address and mask, are single PTX instructions.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

Ref = Any

_THREADS = 128
_WARP = 32
_GLOBAL_MEMORY = 1  # LLVM's number of that address space.


@dataclasses.dataclass(frozen=True)
class MosaicTile:
    """See `pallas_gpu.Tile`."""

    dim: int
    interpret: Any = False
    runs: int = 1

    @property
    def _run(self) -> int:
        """The elements of one access, which must be aligned to its size."""
        return math.gcd(self.dim, 4)

    @property
    def _threads_per_row(self) -> int:
        return min(_WARP, pl.next_power_of_2(pl.cdiv(self.dim, self._run * self.runs)))

    @property
    def num_rows(self) -> int:
        return _THREADS // self._threads_per_row

    @property
    def elements_per_thread(self) -> int:
        return self._run * pl.cdiv(self.dim, self._run * self._threads_per_row)

    def launch(
        self,
        body: Callable[..., None],
        inputs: Sequence[jax.Array],
        arrays: Sequence[jax.Array],
        outputs: Sequence[jax.ShapeDtypeStruct],
        *,
        num_programs: int,
        name: str,
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        def program(*refs: Ref) -> None:
            first, end = len(inputs), len(inputs) + len(arrays)
            body(jax.lax.axis_index("program"), refs[:first], refs[first:end], refs[end:])

        in_place = [jax.new_ref(array) for array in arrays]
        results = pl.kernel(
            program,
            tuple(outputs),
            mesh=plgpu.Mesh(grid=(num_programs,), grid_names=("program",), kernel_name=name),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=self.interpret,
            name=name,
        )(*inputs, *in_place)
        return [jax.freeze(ref) for ref in in_place], results

    def row_numbers(self) -> jax.Array:
        return jax.lax.div(self._iota(0), self._threads_per_row)

    def zeros(self) -> jax.Array:
        shape = _THREADS, self.elements_per_thread
        return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _layout(shape))

    def load(self, array: Ref, rows: jax.Array, wanted: jax.Array) -> jax.Array:
        if array.shape[1] == 1:
            return gather(array, rows, rows * 0, wanted, run=1)
        columns = self._columns()
        return gather(array, rows, columns, wanted & (columns < self.dim), run=self._run)

    def store(self, array: Ref, rows: jax.Array, wanted: jax.Array, values: jax.Array) -> None:
        columns, width = self._columns(), array.shape[1]
        scatter(array, rows, columns, wanted & (columns < width), values, run=min(self._run, width))

    def sum_rows(self, values: jax.Array) -> jax.Array:
        return sum_threads(values, count=self._threads_per_row)

    def _iota(self, axis: int) -> jax.Array:
        shape = _THREADS, self.elements_per_thread
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_layout(shape))

    def _columns(self) -> jax.Array:
        """Returns each element's column. A row's threads take its runs in turn."""
        thread, element = jax.lax.rem(self._iota(0), self._threads_per_row), self._iota(1)
        run = jax.lax.div(element, self._run) * self._threads_per_row + thread
        return run * self._run + jax.lax.rem(element, self._run)


def _layout(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=shape[1])


def _inline(function: Callable[..., Any], *arguments: Any, dtype: Any = None) -> Any:
    """Runs `function`, which builds MLIR, on each thread's line of values.

    It gets a line as a list of scalars, and returns one if there is a `dtype`. A ref or a scalar
    among the arguments arrives as one MLIR value.
    """
    shape = arguments[-1].shape
    layout = _layout(shape)

    def type_of(each: Any) -> Any:
        if isinstance(each, jax.Ref):
            return plgpu.RefType()
        return layout if each.shape else plgpu.Layout.WG_SPLAT(())

    def scalars(value: Any) -> Any:
        if isinstance(value, ir.Value):
            return value
        if not value.shape:
            return value.registers.item()
        return [vector.extract(value.registers[0], [], [index]) for index in range(shape[1])]

    def build(_: Any, *values: Any) -> Any:
        line = function(*map(scalars, values))
        if dtype is None:
            return None
        registers = np.empty(1, object)
        registers[0] = vector.from_elements(ir.VectorType.get(shape[1:], line[0].type), line)
        is_signed = True if dtype == jnp.int32 else None
        return mgpu.FragmentedArray(
            _registers=registers, _layout=layout.to_mgpu(), _is_signed=is_signed
        )

    result = None if dtype is None else plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)
    inline = plgpu.inline_mgpu(arg_types=[*map(type_of, arguments)], return_type=result)
    return inline(build)(*arguments)


def _addresses(
    memory: Any, width: int, rows: list, columns: list, run: int
) -> Iterator[tuple[int, Any]]:
    """Yields the first element and the address of each run. A table may pass 2**31 elements."""
    i64 = ir.IntegerType.get_signless(64)
    base = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL_MEMORY), mgpu.utils.memref_ptr(memory))
    for first in range(0, len(rows) if width > 1 else 1, run):
        row, column = (arith.extsi(i64, line[first]) for line in (rows, columns))
        offset = arith.addi(arith.muli(row, mgpu.c(width, i64)), column)
        yield first, mgpu.utils.getelementptr(base, [offset], memory.type.element_type)


def _operands(run: int) -> tuple[str, str]:
    """Returns the PTX type of a run, and its registers, which are the first operands."""
    registers = ", ".join(f"${index}" for index in range(run))
    return ("b32", registers) if run == 1 else (f"v{run}.b32", f"{{{registers}}}")


def gather(
    array: Ref, rows: jax.Array, columns: jax.Array, wanted: jax.Array, *, run: int
) -> jax.Array:
    """Returns `array[rows, columns]` where `wanted`, and zeros elsewhere.

    Only the first of each `run` indices is looked at, and for an array of width 1 only a thread's
    first.
    """
    (kind, registers), width = _operands(run), array.shape[1]
    clear = "".join(f"mov.b32 ${index}, 0; " for index in range(run))
    ptx = f"{clear}@${run} ld.global.{kind} {registers}, [${run + 1}];"

    def build(corner: Any, rows: list, columns: list, wanted: list) -> list:
        memory, i32, words = corner.owner.operands[0], ir.IntegerType.get_signless(32), []
        result = i32 if run == 1 else llvm.StructType.get_literal([i32] * run)
        for first, address in _addresses(memory, width, rows, columns, run):
            operands, constraints = [wanted[first], address], "=r," * run + "b,l"
            got = llvm.inline_asm(result, operands, ptx, constraints, has_side_effects=True)
            words += [got] if run == 1 else [llvm.extractvalue(i32, got, [i]) for i in range(run)]
        line = [arith.bitcast(corner.type, word) for word in words]
        return line * (len(rows) // len(line))

    # Before JAX 0.12.2, a ref that is handed to inline code counts as written, and so would need a
    # copy of the table. So the code gets a read of the first element, and takes its address.
    return _inline(build, array[0, 0], rows, columns, wanted, dtype=array.dtype)


def scatter(
    array: Ref,
    rows: jax.Array,
    columns: jax.Array,
    wanted: jax.Array,
    values: jax.Array,
    *,
    run: int,
) -> None:
    """Sets `array[rows, columns]` where `wanted`. It looks at the indices that `gather` does."""
    (kind, registers), width = _operands(run), array.shape[1]
    ptx = f"@${run} st.global.{kind} [${run + 1}], {registers};"

    def build(memory: Any, rows: list, columns: list, wanted: list, values: list) -> None:
        i32, void = ir.IntegerType.get_signless(32), ir.Type.parse("!llvm.void")
        for first, address in _addresses(memory, width, rows, columns, run):
            words = [arith.bitcast(i32, value) for value in values[first : first + run]]
            operands = [*words, wanted[first], address]
            llvm.inline_asm(void, operands, ptx, "r," * run + "b,l", has_side_effects=True)

    _inline(build, array, rows, columns, wanted, values)


def sum_threads(values: jax.Array, *, count: int) -> jax.Array:
    """Gives every element the sum of all that its group of `count` threads holds."""

    def build(line: list) -> list:
        total = functools.reduce(arith.addf, line)
        for bit in range(count.bit_length() - 1):
            total = arith.addf(total, mgpu.utils.shfl_bfly(total, 1 << bit))
        return [total] * len(line)

    return _inline(build, values, dtype=values.dtype)
