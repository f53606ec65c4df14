"""A matrix product across unspool's own threads, each of which calls BLAS on blocks of it.

So BLAS's workers never run, and a loop that alternates products with kernels has one pool. The cuts
depend only on sizes, strides and the number of threads, so results repeat to the bit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from unspool.backends.cpu.abi import BoundRoutine, Invocation, Status
from unspool.backends.cpu.native import buffers, contexts, gemm, libraries, threads
from unspool.backends.cpu.native.contexts import ThreadContext
from unspool.backends.cpu.native.gemm import LONGEST, ProductJob, StridedMatrix
from unspool.backends.cpu.native.system import helper
from unspool.backends.cpu.records import WORD
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import load, maximum, minimum, store
from unspool.backends.llvm.values import FALSE, NULL, Reg, i64, offset, select
from unspool.ir.types import F32, F64, I64, Scalar

# Work is in multiplications of a large `gemm`. Reading or writing an element costs several.
_WORK_PER_ELEMENT = 6
_WORK_PER_PART = 2**17
_WORK_PER_FUEL, _WORK_PER_CYCLE = 2**10, 16
_MOST_PARTS = 64  # OpenBLAS has buffers for only so many callers.
_GRAIN = 8  # Cuts fall on multiples of this.
# For a vector or a few totals BLAS adds terms one by one, or across lanes if they are adjacent.
# Otherwise it adds them in blocks.
_FEW_TOTALS, _SHORT_STRETCH, _ADJACENT_STRETCH, _LONG_STRETCH = 1024, 512, 4096, 2**16
_MOST_SPLIT_TOTALS, _FEWEST_SPLIT_TERMS = 2**16, 1024
_FEW_USES, _TILE_BITS = 16, 7  # An operand with so few is packed in tiles that stay in the cache.
# A small matrix times a long one is made in pieces, which stay in the cache and BLAS need not pack.
_SMALL_MATRIX, _WORK_PER_PIECE = 2**11, 2**19
_STRIP = 128  # Rows of a symmetric product. It needs a few strips, and as many terms, to gain.


def run(
    element: Scalar, context: ThreadContext, job: ProductJob, bind: Callable[[str], BoundRoutine]
) -> None:
    """`bind` finds a routine by its name without the prefix."""
    m, n, k = (job.axis(axis).count for axis in range(3))
    job.rounds = _count(job, i64(3), job.sum_axes)
    job.items = _count(job, job.sum_axes + 3, job.batch_axes)
    with flow.when((m * n * job.items).eq(0)):
        flow.return_()
    with flow.when((k * job.rounds).eq(0)):
        _sum_nothing(element, job)
        flow.return_()
    work = _work(job, m, n, k, [i64(1)] * 3)
    most_parts, library = flow.variable(Invocation(context.call).threads), flow.variable(NULL)
    with flow.when(m * n * k > gemm.TINY):
        bound = bind("gemm")
        job.gemm, job.gemv = bound.code, bind("gemv").code
        library.set(bound.address)
        # A library whose threads cannot be turned off is left to use them.
        most_parts.set(select(bound.set_threads.eq(0), 1, minimum(most_parts.get(), _MOST_PARTS)))
        libraries.enter_library(bound.address, 1)
    _plan(element, job, maximum(minimum(most_parts.get(), work // _WORK_PER_PART), 1))
    threads.count_work(_work(job, m, n, k, _cuts(job)) // _WORK_PER_CYCLE)
    _spread(element, context, job)
    with flow.when(library.get().ne(0)):
        libraries.leave_library(library.get())
    with flow.when(job.failed, rare=True):
        contexts.abandon(context, Status.NO_MEMORY)
    context.fuel -= work // _WORK_PER_FUEL
    with flow.when(context.fuel < 0, rare=True):
        contexts.poll(context.address)


def _work(job: ProductJob, m: Reg, n: Reg, k: Reg, cuts: Sequence[Reg]) -> Reg:
    """A matrix is passed over once for each piece of the axis that it lacks."""
    sizes = (k * n * cuts[0] + m * k * cuts[1] + m * n * cuts[2]) * _WORK_PER_ELEMENT
    return (m * n * k + sizes) * job.rounds * job.items


def _count(job: ProductJob, first: Reg, axes: Reg) -> Reg:
    total = flow.variable(i64(1))
    with flow.count(first, first + axes) as number:
        total.set(total.get() * job.axis(number).count)
    return total.get()


def _sum_nothing(element: Scalar, job: ProductJob) -> None:
    with flow.when(~job.adds), flow.count(0, job.items) as item:
        data = offset(job.out, element, job.offsets(job.sum_axes + 3, job.batch_axes, item)[2])
        out = gemm.output_of(job, element, data, job.axis(0).count, job.axis(1).count)
        gemm.add_up(out, NULL, i64(0), FALSE)


def _cuts(job: ProductJob) -> list[Reg]:
    return [load(I64, ProductJob.cuts.of(job) + WORD * axis) for axis in range(3)]


def _plan(element: Scalar, job: ProductJob, wanted: Reg) -> None:
    """Share out the batch if it is long, the sum if that is, and else squarish blocks."""
    rows, columns, terms = map(job.axis, range(3))
    m, n, k = rows.count, columns.count, terms.count
    job.parts = wanted
    with flow.when(job.adds & (wanted > 1)), flow.when(_has_repeated_elements(job)):
        job.parts = 1
    parts, single = job.parts, job.items.eq(1)
    pieces = select((job.items >= 4 * parts) | (job.items % parts).eq(0), 1, parts)
    longer, shorter = maximum(m, n), minimum(m, n)
    is_deep = (k >= pieces * _FEWEST_SPLIT_TERMS) & (k > 4 * longer)
    deep_cuts = select(single & is_deep & (m * n <= _MOST_SPLIT_TOTALS), pieces, 1)
    many, few = flow.variable(pieces // deep_cuts), flow.variable(i64(1))
    with flow.loop() as leave_if:
        leave_if((many.get() & 1).ne(0) | (2 * longer * few.get() >= shorter * many.get()))
        many.set(many.get() >> 1)
        few.set(few.get() << 1)
    mirrored = rows.left.eq(columns.right) & terms.left.eq(terms.right) & job.left.eq(job.right)
    large = m.eq(n) & (m >= maximum(parts, 3) * _STRIP) & (k >= 2 * _STRIP)
    job.is_symmetric = mirrored & large & single & job.rounds.eq(1) & ~job.adds
    strips = (m // (2 * _STRIP * parts) + 1) * 2 * parts
    across = select(m >= n, few.get(), many.get())
    across *= select(_is_small_matrix(m, k), _quotient(m * n * k // _WORK_PER_PIECE, across) + 1, 1)
    cuts = select(m >= n, many.get(), few.get()), across, deep_cuts
    left, right = gemm.operands_of(job, element, job.left, job.right, m, n, k)
    in_tiles = (shorter <= _FEW_USES) & ~(left.suits_blas & right.suits_blas)
    most = select(in_tiles & deep_cuts.eq(1), _TILE_BITS, LONGEST.bit_length() - 1)
    for axis, (cut, length) in enumerate(zip(cuts, (m, n, i64(0)), strict=True)):
        cut = select(job.is_symmetric, 1 if axis else strips, cut)
        store(ProductJob.cuts.of(job) + WORD * axis, maximum(cut, (length >> most) + 1))

    job.stretch, job.has_totals = LONGEST, _cuts(job)[2] > 1
    if element is F32:
        is_short = shorter.eq(1) | (m * n <= _FEW_TOTALS)
        short = select(terms.left.eq(1) & terms.right.eq(1), _ADJACENT_STRETCH, _SHORT_STRETCH)
        short = select(_is_small_matrix(m, n), _SHORT_STRETCH, short)
        job.stretch = select(is_short, short, _LONG_STRETCH)
        job.has_totals |= (k * job.rounds > job.stretch) | (job.rounds > _SHORT_STRETCH // 4)
    job.stretch = select(in_tiles, 1 << _TILE_BITS, job.stretch)


def _is_small_matrix(rows: Reg, columns: Reg) -> Reg:
    return (minimum(rows, columns) > _GRAIN) & (rows * columns <= _SMALL_MATRIX)


def _has_repeated_elements(job: ProductJob) -> Reg:
    """Whether the output might: the gradient of a broadcast or of sliding windows does."""

    def reach(number: Reg) -> tuple[Reg, Reg]:
        axis = job.axis(number)
        is_summed = (number >= 2) & (number < job.sum_axes + 3)
        return maximum(axis.out, -axis.out), select(is_summed, 0, axis.count - 1)

    count, found = job.sum_axes + job.batch_axes + 3, flow.variable(FALSE)
    with flow.count(0, count) as number:
        (stride, steps), inner = reach(number), flow.variable(i64(0))
        with flow.count(0, count) as other:
            smaller, its_steps = reach(other)
            inner.set(
                inner.get() + select(other.ne(number) & (smaller <= stride), smaller * its_steps, 0)
            )
        found.set(found.get() | (steps > 0) & (stride <= inner.get()))
    return found.get()


def _spread(element: Scalar, context: ThreadContext, job: ProductJob) -> None:
    out = gemm.output_of(job, element, job.out, job.axis(0).count, job.axis(1).count)
    pieces = _cuts(job)[2]
    with flow.when(pieces > 1):
        job.totals = buffers.take(pieces * out.size * F64.bytes, False)
        job.failed = job.totals.eq(0)
    task = helper(threads.TASK, f"product_part.{element}", partial(_run_part, element))
    with flow.when(~job.failed):
        threads.spread(task, job.address, job.parts, context.address)
    with flow.when(job.totals.ne(0)):
        gemm.add_up(out, job.totals, pieces, job.adds)
        buffers.recycle(job.totals)


def _run_part(element: Scalar, address: Reg, part: Reg, _: Reg) -> None:
    job = ProductJob(address)
    rows, columns, terms = axes = [job.axis(axis) for axis in range(3)]
    cuts = _cuts(job)
    begin, end = threads.portion(job.items * cuts[0] * cuts[1] * cuts[2], part, job.parts)
    with flow.count(begin, end) as unit:
        pieces, item = [], unit
        for cut in cuts:
            pieces.append(_remainder(item, cut))
            item = _quotient(item, cut)
        # A short strip and a long one come in turn, so that parts are alike.
        turn = select((unit & 1).eq(0), unit >> 1, cuts[0] - 1 - (unit >> 1))
        pieces[0] = select(job.is_symmetric, turn, pieces[0])
        (i, m), (j, n), (first, k) = map(_piece, [axis.count for axis in axes], pieces, cuts)
        n = select(job.is_symmetric, i + m, n)
        in_a, in_b, in_c = job.offsets(job.sum_axes + 3, job.batch_axes, item)
        a = offset(job.left, element, in_a + i * rows.left + first * terms.left)
        b = offset(job.right, element, in_b + j * columns.right + first * terms.right)
        c = offset(job.out, element, in_c + i * rows.out + j * columns.out)
        with flow.when((m * n).ne(0)):
            gemm.multiply(
                element, job, a, b, c, m, n, k, offset(job.totals, F64, pieces[2] * m * n)
            )
        with flow.when(job.is_symmetric):
            _mirror(gemm.output_of(job, element, job.out, rows.count, rows.count), i, i + m)


def _quotient(number: Reg, divisor: Reg) -> Reg:
    """Most products are not cut, and a division takes as long as a tiny product does."""
    return flow.usually(divisor.eq(1), lambda: number, lambda: number // divisor)


def _remainder(number: Reg, divisor: Reg) -> Reg:
    return number - _quotient(number, divisor) * divisor


def _piece(length: Reg, number: Reg, pieces: Reg) -> tuple[Reg, Reg]:
    """Its start and its length."""
    grains = (length + (_GRAIN - 1)) // _GRAIN
    begin, end = (
        minimum(_quotient(grains * n, pieces) * _GRAIN, length) for n in (number, number + 1)
    )
    return begin, end - begin


def _mirror(out: StridedMatrix, begin: Reg, end: Reg) -> None:
    """Copy these rows, as far as the diagonal, to the columns of the same numbers."""
    with flow.count(0, end) as column, flow.count(maximum(begin, column + 1), end) as row:
        store(out.at(column, row), out.load(row, column))
