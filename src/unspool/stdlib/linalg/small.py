"""Stacks of matrices of a small, fixed size. Each is loaded into registers, in a parallel loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from unspool.frontend.library.broadcasting import as_array, broadcast_shape, spread, unwrapped
from unspool.frontend.library.registry import implements
from unspool.frontend.symbolic.context import SHORT, Context
from unspool.frontend.symbolic.values import ArrayValue, Object, Operand, known_length
from unspool.frontend.symbolic.views import View
from unspool.ir import build, ops
from unspool.ir.core import FALSE, Value, const
from unspool.ir.nodes import Failure
from unspool.stdlib.linalg import matrices, spectral
from unspool.stdlib.linalg.matrices import Matrix

MOST_ELIMINATED = 6  # Elimination is cheap enough to write out for every array held in registers.
_SINGULAR = Failure(np.linalg.LinAlgError, "Singular matrix")
_INDEFINITE = Failure(np.linalg.LinAlgError, "Matrix is not positive definite")
_NO_EIGENVALUES = Failure(np.linalg.LinAlgError, "Eigenvalues did not converge")
_NO_SVD = Failure(np.linalg.LinAlgError, "SVD did not converge")


def _size(array: ArrayValue) -> tuple[int, ...]:
    return tuple(known_length(length) or 0 for length in array.shape[-2:])


def fits(*stacks: ArrayValue, most: int = SHORT) -> bool:
    return all(0 < length <= most for stack in stacks for length in _size(stack))


def fits_reals(stack: ArrayValue, most: int = SHORT) -> bool:
    return fits(stack, most=most) and not stack.element.is_complex


def _over_stacks(
    cx: Context,
    operands: Sequence[ArrayValue],
    shapes: Sequence[Sequence[int]],
    compute: Callable[..., Sequence[Matrix | Value]],
) -> list[View]:
    """Apply `compute` to each set of matrices. It gives results of these `shapes`."""
    batch = broadcast_shape(cx, *(array.shape[:-2] for array in operands))
    stacks = [spread(cx, array, batch + array.shape[-2:]) for array in operands]
    results = [cx.allocate(stacks[0].element, (*batch, *map(build.i64, s))) for s in shapes]

    def one(*place: Value) -> None:
        def load(stack: ArrayValue) -> Matrix:
            return matrices.tabulate(
                _size(stack), lambda *at: stack.at([*place, *map(build.i64, at)])
            )

        for result, part in zip(results, compute(*map(load, stacks)), strict=True):
            for at, entry in np.ndenumerate(np.asarray(part, object)):
                result.store([*place, *map(build.i64, at)], entry)

    if batch:
        with cx.iteration():
            build.parallel(batch, one)  # Never unrolled: the body is long.
    else:
        one()
    return results


def polynomial_det(a: Any) -> Any:
    """`det`, for code in the language, at any fixed size."""
    return np.linalg.det(a)


@implements(polynomial_det)
def det(cx: Context, a: Object) -> Operand:
    (result,) = _over_stacks(cx, [as_array(cx, a)], [()], lambda m: [matrices.determinant(m)])
    return unwrapped(result)


def slogdet(cx: Context, a: ArrayValue) -> list[Operand]:
    def compute(rows: Matrix) -> list[Value]:
        odd = matrices.eliminate(rows)
        pivots = [*rows.diagonal()]
        singular = reduce(ops.or_, [ops.eq(pivot, 0.0) for pivot in pivots])
        total = reduce(ops.add, [ops.log(ops.absolute(pivot)) for pivot in pivots])
        signs = [ops.select(ops.isnan(x), x, ops.copysign(1.0, x)) for x in pivots]
        sign = reduce(ops.mul, signs, ops.select(odd, const(a.element, -1), 1.0))
        return [ops.select(singular, 0.0, sign), ops.select(singular, -np.inf, total)]

    return [*map(unwrapped, _over_stacks(cx, [a], [(), ()], compute))]


def solve(cx: Context, a: ArrayValue, b: ArrayValue) -> View:
    def compute(matrix: Matrix, sides: Matrix) -> list[Matrix]:
        solution, regular = matrices.solve(matrix, sides)
        build.check(regular, _SINGULAR)
        return [solution]

    return _over_stacks(cx, [a, b], [_size(b)], compute)[0]


def cholesky(cx: Context, a: ArrayValue) -> View:
    def compute(matrix: Matrix) -> list[Matrix]:
        factor, definite = matrices.cholesky(matrix)
        build.check(definite, _INDEFINITE)
        return [factor]

    return _over_stacks(cx, [a], [_size(a)], compute)[0]


def _has_nan(entries: Matrix) -> Value:
    return reduce(ops.or_, map(ops.isnan, entries.flat))


def _cannot_converge(symmetric: Matrix) -> Value:
    """Whether LAPACK is sure to fail. It passes over a NaN in a block of one or two rows."""
    if len(symmetric) <= 2:
        return FALSE
    is_one_block = reduce(ops.and_, [ops.ne(entry, 0.0) for entry in symmetric.diagonal(1)])
    return ops.isnan(symmetric[0, -1]) | (is_one_block & _has_nan(symmetric))


def eigh(cx: Context, a: ArrayValue, upper: bool, order: int) -> list[View]:
    def compute(matrix: Matrix) -> Sequence[Matrix]:
        below = np.tri(len(matrix), dtype=bool)
        symmetric = np.where(below != upper, matrix, matrix.T)
        build.check(~_cannot_converge(symmetric), _NO_EIGENVALUES)
        return spectral.eigh(symmetric, order)

    return _over_stacks(cx, [a], [_size(a)[1:], _size(a)], compute)


def svd(cx: Context, a: ArrayValue, full: bool, order: int) -> list[View]:
    rows, columns = _size(a)
    rank = min(rows, columns)
    shapes = [(rows, rows if full else rank), (rank,), (columns if full else rank, columns)]

    def compute(matrix: Matrix) -> Sequence[Matrix]:
        build.check(~_has_nan(matrix), _NO_SVD)
        # Columns of zeros make a tall matrix square, and never mix with the others.
        square = np.full((max(rows, columns),) * 2, build.zero(a.element))
        square[:, :rank] = matrix if rows >= columns else matrix.T
        left, values, right = spectral.svd(square, order, rank)
        factors = (left, values, right.T) if rows >= columns else (right, values, left.T)
        return [x[*map(slice, shape)] for x, shape in zip(factors, shapes, strict=True)]

    return _over_stacks(cx, [a], shapes, compute)
