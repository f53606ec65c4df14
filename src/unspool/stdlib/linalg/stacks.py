"""`np.linalg`: each function takes one matrix, or a stack of them in the last two axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unspool.frontend.library.assignment import assign
from unspool.frontend.library.broadcasting import (
    as_array,
    better_known,
    broadcast_shape,
    converted,
    equal_shapes,
    sample,
    spread,
    unwrapped,
)
from unspool.frontend.library.creation import eye
from unspool.frontend.library.operands import as_literal, require_shapes, specialise
from unspool.frontend.library.promotion import float_type
from unspool.frontend.library.rearranging import rearranged, with_new_axes
from unspool.frontend.library.registry import implements
from unspool.frontend.symbolic.context import SHORT, Context
from unspool.frontend.symbolic.values import (
    ArrayValue,
    Lazy,
    Object,
    Operand,
    Struct,
    integer,
    known_length,
)
from unspool.frontend.symbolic.views import ZERO, AffineIndex, View
from unspool.ir import build
from unspool.ir.build import Values
from unspool.ir.core import FALSE, Value
from unspool.ir.nodes import Failure
from unspool.ir.types import Scalar
from unspool.stdlib.linalg import elimination, matrices, spectral
from unspool.stdlib.linalg.matrices import Matrix

_SINGULAR = Failure(np.linalg.LinAlgError, "Singular matrix")


class EighResult(NamedTuple):
    eigenvalues: View
    eigenvectors: View


class SVDResult(NamedTuple):
    U: View
    S: View
    Vh: View


def _matrices(
    cx: Context, thing: Object, square: bool = True, to: Scalar | None = None
) -> ArrayValue:
    array = as_array(cx, thing)
    specialise(cx, array.shape[-2:])
    if array.rank < 2:
        require_shapes(cx, FALSE, "expected a matrix, but the shape is {}", array.shape)
    if square:
        fits = equal_shapes(cx, array.shape[-1:], array.shape[-2:-1])
        require_shapes(cx, fits, "expected a square matrix, but the shape is {}", array.shape)
        size = better_known(*array.shape[-2:])
        array = Lazy((*array.shape[:-2], size, size), array.element, array.at, array.reads)
    return converted(cx, array, to or float_type(cx, [sample(array)]))


def _fixed(lengths: Sequence[Value]) -> list[int] | None:
    known = [n for n in map(known_length, lengths) if n and n <= SHORT]
    return known if len(known) == len(lengths) else None


def _load(array: ArrayValue) -> Matrix | None:
    lengths = _fixed(array.shape)
    if lengths is None:
        return None
    return matrices.tabulate(lengths, lambda *place: array.at([*map(build.i64, place)]))


def _over_stacks(
    cx: Context,
    operands: Sequence[ArrayValue],
    shapes: Sequence[Values],
    compute: Callable[..., Sequence[Matrix | Object]],
) -> list[View]:
    """Apply `compute` to each set of matrices. It gives registers or arrays, of these `shapes`."""
    batch = broadcast_shape(cx, *(array.shape[:-2] for array in operands))
    stacks = [spread(cx, array, batch + array.shape[-2:]) for array in operands]
    results = [cx.allocate(operands[0].element, batch + shape) for shape in shapes]

    def one(*place: Value) -> None:
        affines = [*map(AffineIndex, place), AffineIndex(axis=0), AffineIndex(axis=1)]
        computed = compute(*(rearranged(array, array.shape[-2:], affines) for array in stacks))
        for result, part in zip(results, computed, strict=True):
            if isinstance(part, np.ndarray):
                for at, entry in np.ndenumerate(part):
                    result.store([*place, *map(build.i64, at)], entry)
            else:
                assign(cx, result.item(*place), part)

    if batch:
        with cx.iteration():
            build.parallel(batch, one)  # Never unrolled: the body is long.
    else:
        one()
    return results


@implements(np.linalg.det)
def _det(cx: Context, a: Object) -> Operand:
    def compute(matrix: ArrayValue) -> list[Matrix | Object]:
        entries = _load(matrix)
        if entries is None:
            return [cx.call(elimination.determinant, cx.force(matrix))]
        return [np.array(matrices.determinant(entries))]

    return unwrapped(_over_stacks(cx, [_matrices(cx, a)], [()], compute)[0])


@implements(np.linalg.solve)
def _solve(cx: Context, a: Object, b: Object) -> ArrayValue:
    given = as_array(cx, b)
    type = float_type(cx, [sample(as_array(cx, a)), sample(given)])
    left = _matrices(cx, a, to=type)
    right = _matrices(cx, with_new_axes(given, [1]) if given.rank == 1 else given, False, type)
    fits = equal_shapes(cx, left.shape[-1:], right.shape[-2:-1])
    require_shapes(cx, fits, "cannot solve with shapes {} and {}", left.shape, given.shape)
    shape = (left.shape[-1], right.shape[-1])
    right = Lazy(right.shape[:-2] + shape, type, right.at, right.reads)

    def compute(matrix: ArrayValue, sides: ArrayValue) -> list[Matrix | Object]:
        known = _load(sides)
        entries = None if known is None else _load(matrix)
        if known is None or entries is None:
            return [cx.call(elimination.solve, cx.force(matrix), cx.force(sides))]
        solution, regular = matrices.solve(entries, known)
        build.check(regular, _SINGULAR)
        return [solution]

    (x,) = _over_stacks(cx, [left, right], [shape], compute)
    if given.rank > 1:
        return x
    return x.through(
        x.shape[:-1], [*(AffineIndex(axis=axis) for axis in range(x.rank - 1)), AffineIndex(ZERO)]
    )


@implements(np.linalg.inv)
def _inv(cx: Context, a: Object) -> ArrayValue:
    array = _matrices(cx, a)
    return _solve(cx, array, eye(cx, integer(array.shape[-1]), dtype=array.element.dtype))


@implements(np.linalg.cholesky)
def _cholesky(cx: Context, a: Object, /) -> ArrayValue:
    def compute(matrix: ArrayValue) -> list[Matrix | Object]:
        return [cx.call(elimination.cholesky, cx.force(matrix))]

    array = _matrices(cx, a)
    return _over_stacks(cx, [array], [array.shape[-2:]], compute)[0]


def _small(cx: Context, array: ArrayValue, name: str) -> list[int]:
    lengths = _fixed(array.shape[-2:])
    if lengths is None:
        raise cx.error(
            f"`np.linalg.{name}` takes matrices of up to {SHORT} rows and columns",
            "give the matrix a small, fixed size, or decompose it outside the compiled function",
        )
    if cx.order > spectral.HIGHEST_ORDER:
        hint = "take a derivative of the first or the second order"
        raise cx.error(f"`np.linalg.{name}` cannot be differentiated {cx.order} times", hint)
    return lengths


def _eigen(cx: Context, a: Object, triangle: Object) -> list[View]:
    array = _matrices(cx, a)
    size, _ = _small(cx, array, "eigh")
    if triangle not in ("L", "U"):
        raise cx.error("`UPLO` must be 'L' or 'U'", "write it as a literal")

    def compute(matrix: ArrayValue) -> Sequence[Matrix | Object]:
        def entry(*place: int) -> Value:
            return matrix.at([*map(build.i64, sorted(place, reverse=triangle == "L"))])

        return spectral.eigh(matrices.tabulate((size, size), entry), cx.order)

    return _over_stacks(cx, [array], [array.shape[-1:], array.shape[-2:]], compute)


@implements(np.linalg.eigh)
def _eigh(cx: Context, a: Object, UPLO: Object = "L") -> Struct:
    return _named(EighResult, _eigen(cx, a, UPLO))


@implements(np.linalg.eigvalsh)
def _eigvalsh(cx: Context, a: Object, UPLO: Object = "L") -> View:
    return _eigen(cx, a, UPLO)[0]


@implements(np.linalg.svd)
def _svd(cx: Context, a: Object, full_matrices: Object = True, compute_uv: Object = True) -> Object:
    array = _matrices(cx, a, square=False)
    rows, columns = _small(cx, array, "svd")
    rank = min(rows, columns)
    full = as_literal(cx, full_matrices, "`full_matrices`")
    shapes = [(rows, rows if full else rank), (rank,), (columns if full else rank, columns)]

    def compute(matrix: ArrayValue) -> Sequence[Matrix | Object]:
        entries = _load(matrix)
        assert entries is not None
        # Columns of zeros make a tall matrix square, and never mix with the others.
        square = np.full((max(rows, columns),) * 2, build.zero(array.element))
        square[:, :rank] = entries if rows >= columns else entries.T
        left, values, right = spectral.svd(square, cx.order)
        factors = (left, values, right.T) if rows >= columns else (right, values, left.T)
        return [x[*map(slice, shape)] for x, shape in zip(factors, shapes, strict=True)]

    parts = _over_stacks(cx, [array], [tuple(map(build.i64, shape)) for shape in shapes], compute)
    return _named(SVDResult, parts) if as_literal(cx, compute_uv, "`compute_uv`") else parts[1]


@implements(np.linalg.svdvals)
def _svdvals(cx: Context, x: Object, /) -> Object:
    return _svd(cx, x, compute_uv=False)


def _named(cls: type[EighResult | SVDResult], parts: Sequence[View]) -> Struct:
    return Struct(cls, dict(zip(cls._fields, parts, strict=True)))
