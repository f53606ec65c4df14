"""Lowering of array operations to loops over elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from unspool.ir import build, nodes
from unspool.ir.array_ops import Contraction, Window, emit_body, windows_of
from unspool.ir.core import FALSE, TRUE, Const, Function, Op, Value
from unspool.ir.notes import Optimization
from unspool.ir.traverse import walk
from unspool.passes.array_lowering.split_sums import split_product
from unspool.passes.array_lowering.tiling import tiled_contraction
from unspool.passes.editing import edit, noted
from unspool.passes.memory.local_arrays import MOST_ELEMENTS

_WORK_FOR_A_CALL = 1024  # Multiplications in one member of a batch.


def lower_small_array_ops(function: Function) -> Function:
    """Make serial loops of the array operations in kernels, and of those on small fixed sizes.

    parallel i: y = m @ x[i]   ->   parallel i: loop j: y[j] = loop k: m[j, k] * x[i, k]

    These gain more from the optimiser than from their own derivative rules.
    """
    chosen = _in_kernels(function).union(filter(is_small, _array_ops(function.body.ops)))

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.ArrayOp) or op not in chosen:
            return None
        emit_body(op, in_kernel=True)
        return ()

    return edit(function, change) if chosen else function


def lower_array_ops(function: Function, libraries: bool = False, barriers: bool = True) -> Function:
    """Make parallel loops of the rest, or with `libraries` calls of BLAS and LAPACK.

    Without `barriers`, none is left to the groups of a GPU.
    The result is not meant to be differentiated.
    """

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.ArrayOp) or _is_lowered(op):
            return None
        inputs, outputs = windows_of(op)
        if isinstance(op.operation, Contraction) and op.operation.summed:
            tiled = split_product if function.for_gpu and barriers else tiled_contraction
            (_by_blas if libraries else tiled)(op.operation, inputs, outputs[0])
        elif function.for_gpu and (barriers or not op.operation.has_nest):
            op.operation.on_gpu(inputs, outputs)
        elif libraries:
            op.operation.with_libraries(inputs, outputs)
        else:
            op.operation.body(inputs, outputs, in_kernel=False)
        return ()

    # One operation can be made of others.
    while not all(map(_is_lowered, _array_ops(function.body.ops))):
        function = edit(lower_small_array_ops(function), change)
    products = [op for op in _array_ops(function.body.ops) if not op.operation.by_groups]
    return noted(function, [Optimization.BY_BLAS.at(op.location) for op in products])


def _by_blas(product: Contraction, inputs: Sequence[Window], output: Window) -> None:
    """A batch of small matrices gains more from lanes across it than from a call for each."""
    (rows, columns, batch), lengths = product.groups(product.terms[2]), product.lengths(inputs)
    work = build.product([lengths[letter] for letter in (*rows, *columns, *product.summed)])
    only_dots = not rows and not columns
    build.if_(
        FALSE if only_dots else work >= _WORK_FOR_A_CALL if batch else TRUE,
        lambda: replace(product, by_blas=True).emit(inputs, [output]),
        lambda: tiled_contraction(product, inputs, output),
    )


def _is_lowered(op: nodes.ArrayOp) -> bool:
    by_blas = isinstance(op.operation, Contraction) and op.operation.by_blas
    return by_blas or op.operation.by_groups


def _array_ops(ops: Sequence[Op]) -> list[nodes.ArrayOp]:
    return [op for op in walk(ops) if isinstance(op, nodes.ArrayOp)]


def _in_kernels(function: Function) -> set[nodes.ArrayOp]:
    return set(_array_ops([op for op in walk(function.body.ops) if isinstance(op, nodes.Parallel)]))


def is_small(op: nodes.ArrayOp) -> bool:
    """Whether all its windows have literal shapes, of sizes that scalar replacement takes."""
    inputs, outputs = windows_of(op)
    return all(
        math.prod(int(n.value) if isinstance(n, Const) else MOST_ELEMENTS + 1 for n in window.shape)
        <= MOST_ELEMENTS
        for window in inputs + outputs
    )
