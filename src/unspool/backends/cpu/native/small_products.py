"""Products of small matrices, by a register-tiled kernel of our own.

Planning a call of BLAS, and setting its threads, takes longer than such a product does.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from unspool.backends.cpu.native import gemm
from unspool.backends.cpu.native.gemm import ProductJob, StridedMatrix
from unspool.backends.cpu.native.system import helper
from unspool.backends.cpu.records import CACHE_LINE
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import (
    Symbol,
    below,
    convert,
    intrinsic,
    lane_bits,
    load,
    masked_load,
    masked_store,
    minimum,
    shuffle,
    stack,
    store,
)
from unspool.backends.llvm.values import FALSE, PTR, TRUE, Reg, i64, literal, literals, splat
from unspool.ir.types import BOOL, I32, Scalar

_LONGEST_SIDE = 32
_TILE_ROWS = 8  # Enough sums at once to hide the latency of a multiply-add.
_SMALL_PRODUCT = Symbol("small_product", BOOL, (PTR,))


def attempt(element: Scalar, lanes: int, job: ProductJob) -> Reg:
    """Make a product of two matrices if it is small, and tell whether that was done."""
    code = helper(_SMALL_PRODUCT, f"small_product.{element}", partial(_write, element, lanes))
    return _SMALL_PRODUCT.call_at(code, job.address)


def _write(element: Scalar, lanes: int, address: Reg) -> Reg:
    job = ProductJob(address)
    m, n, k = (job.axis(axis).count for axis in range(3))
    left, right = gemm.operands_of(job, element, job.left, job.right, m, n, k)
    out = gemm.output_of(job, element, job.out, m, n)
    small = below(m - 1 | n - 1 | k - 1, _LONGEST_SIDE)
    in_rows = out.across.eq(1) & (right.across.eq(1) | right.down.eq(1) | k.eq(1))
    with flow.when(~(small & (in_rows | n.eq(1)))):
        flow.return_(FALSE)
    product = _scratch(element, m, n)
    has_nan = _multiply(left, _by_rows(right, lanes), product, lanes)
    with flow.when(has_nan & (job.left_zeros_win | job.right_zeros_win), rare=True):
        flow.return_(FALSE)

    def deliver(adds: bool) -> None:
        with _strips(n, lanes) as (column, mask), flow.count(0, m) as row:
            total = load(element, product.at(row, column), lanes)
            if adds:
                total += masked_load(element, out.at(row, column), mask)
            masked_store(out.at(row, column), total, mask)

    flow.if_(job.adds, partial(deliver, True), partial(deliver, False))
    return TRUE


def _scratch(element: Scalar, rows: Reg, columns: Reg) -> StridedMatrix:
    memory = stack(_LONGEST_SIDE**2 * element.bytes, CACHE_LINE)
    return StridedMatrix(element, memory, rows, columns, i64(_LONGEST_SIDE), i64(1))


@contextmanager
def _strips(columns: Reg, lanes: int) -> Iterator[tuple[Reg, Reg]]:
    """The first column of each vector of a row, and which of its lanes are in the row."""
    with flow.count(0, columns, lanes) as column:
        yield column, literals(I32, range(lanes)) < convert(columns - column, I32)


def _by_rows(matrix: StridedMatrix, lanes: int) -> StridedMatrix:
    """The matrix, or if it lies by columns a copy, which perfect shuffles make square by square."""
    element, copy = matrix.element, _scratch(matrix.element, matrix.rows, matrix.columns)
    by_columns = matrix.across.ne(1) & matrix.columns.ne(1)
    half, picks = lanes // 2, [k // 2 + k % 2 * lanes for k in range(lanes)]
    with (
        flow.when(by_columns),
        _strips(matrix.rows, lanes) as (top, mask),
        flow.count(0, matrix.columns, lanes) as left,
    ):
        columns = (minimum(left + k, matrix.columns - 1) for k in range(lanes))
        square = [masked_load(element, matrix.at(top, column), mask) for column in columns]
        for _ in range(half.bit_length()):
            pairs = zip(square[:half], square[half:], strict=True)
            square = [shuffle(a, [k + h for k in picks], b) for a, b in pairs for h in (0, half)]
        for k, row in enumerate(square):
            store(copy.at(top + k, left), row)
    return matrix.unless(by_columns, copy)


def _multiply(left: StridedMatrix, right: StridedMatrix, product: StridedMatrix, lanes: int) -> Reg:
    """Fill `product`, and tell whether it holds a NaN. The last tile repeats the last row."""
    element, has_nan = product.element, flow.variable(FALSE)
    with (
        _strips(right.columns, lanes) as (column, mask),
        flow.count(0, left.rows, _TILE_ROWS) as top,
    ):
        rows = [minimum(top + row, left.rows - 1) for row in range(_TILE_ROWS)]
        sums = [flow.variable(literal(element, 0, lanes)) for _ in rows]
        with flow.count(0, left.columns) as term:
            factors = masked_load(element, right.at(term, column), mask)
            for row, total in zip(rows, sums, strict=True):
                weight = splat(left.load(row, term), lanes)
                total.set(intrinsic("fmuladd", weight, factors, total.get()))
        for place, total in enumerate(sums):
            store(product.at(top + place, column), found := total.get())
            has_nan.set(has_nan.get() | lane_bits(found.ne(found) & mask).ne(0))
    return has_nan.get()
