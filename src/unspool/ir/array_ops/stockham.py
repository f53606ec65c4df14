"""The FFT of one line in a thread's own memory, by Stockham's mixed-radix autosort algorithm.

A stage of radix r joins r transforms of length `done` into one. It reads one half of the work array
and writes the other, so no digits are left to reverse. All indices depend on the length alone, so
SIMD lanes that hold different lines run in step, with plain vector loads and stores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from unspool.ir import build, ops
from unspool.ir.build import i64
from unspool.ir.core import Value
from unspool.ir.types import I64, Scalar

_UNROLLED = (8, 4, 2, 3, 5)  # The radices that have a butterfly of their own.


class Phasor(NamedTuple):
    """A complex value. In memory its two parts lie side by side, along the last axis."""

    real: Value
    imag: Value

    @staticmethod
    def load(array: Value, *at: Value) -> Phasor:
        *row, k = at
        return Phasor(build.load(array, (*row, 2 * k)), build.load(array, (*row, 2 * k + 1)))

    def store(self, array: Value, *at: Value) -> None:
        *row, k = at
        for index, part in enumerate(self):
            build.store(array, (*row, 2 * k + index), part)

    def plus(self, other: Phasor) -> Phasor:
        return Phasor(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Phasor) -> Phasor:
        return Phasor(self.real - other.real, self.imag - other.imag)

    def times(self, other: Phasor) -> Phasor:
        (a, b), (c, d) = self, other
        return Phasor(a * c - b * d, a * d + b * c)

    def scaled(self, factor: Value | float) -> Phasor:
        return Phasor(self.real * factor, self.imag * factor)

    def conjugate(self) -> Phasor:
        return Phasor(self.real, -self.imag)

    def turned(self, sign: int) -> Phasor:
        """Times `sign * 1j`."""
        return Phasor(-self.imag, self.real) if sign > 0 else Phasor(self.imag, -self.real)


def root_of_unity(k: Value, n: Value, sign: int, element: Scalar) -> Phasor:
    """exp(sign * 2j * pi * k / n) for k in [0, n), right to an ulp or so, and exact on the axes.

    Whole quarter turns are taken off in integers.
    """
    per_step = 1.0 / build.cast(n, element)
    quarters = build.cast(ops.rint(build.cast(k, element) * (4.0 * per_step)), I64)
    angle = build.cast(4 * k - quarters * n, element) * (math.pi / 2 * per_step)
    cos, sin = ops.cos(angle), ops.sin(angle)
    odd, back = ops.ne(quarters & 1, 0), ops.ne(quarters & 2, 0)
    x, y = ops.select(odd, -sin, cos), ops.select(odd, cos, sin)
    return Phasor(ops.select(back, -x, x), ops.select(back, -y, y) * float(sign))


def next_radix(rest: Value) -> Value:
    """4, or else the least prime factor of a number above 1."""
    (factor,) = build.while_(
        lambda f: ops.ne(rest % f, 0) & (f < rest), [i64(2)], lambda f: [f + 1]
    )
    return ops.select(ops.eq(rest & 3, 0), i64(4), factor)


def is_unrolled(radix: Value) -> Value:
    return reduce(ops.or_, (ops.eq(radix, known) for known in _UNROLLED))


def for_radix(radix: Value, unrolled: Callable[[int], None], other: build.Body) -> None:
    """Emit a branch for each radix that has a butterfly of its own, and one for the others."""
    for known in reversed(_UNROLLED):
        other = partial(build.if_, ops.eq(radix, known), partial(unrolled, known), other)
    other()


def butterfly(x: Sequence[Phasor], sign: int) -> list[Phasor]:
    """The transform of 2 values, of 4, of 8, or of an odd number."""
    count = len(x)
    if count == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if count == 4:
        (a, b), (c, d) = butterfly(x[::2], sign), butterfly(x[1::2], sign)
        return [a.plus(c), b.plus(d.turned(sign)), a.minus(c), b.minus(d.turned(sign))]
    if count == 8:
        evens, (a, b, c, d) = butterfly(x[::2], sign), butterfly(x[1::2], sign)
        b, d = (z.plus(z.turned(sign)).scaled(math.sqrt(0.5)) for z in (b, d.turned(sign)))
        pairs = list(zip(evens, (a, b, c.turned(sign), d), strict=True))
        return [*(e.plus(o) for e, o in pairs), *(e.minus(o) for e, o in pairs)]
    half = range(1, count // 2 + 1)
    sums, gaps = zip(*(butterfly([x[t], x[-t]], sign) for t in half), strict=True)
    out = [reduce(Phasor.plus, sums, x[0])] * count
    for u in half:
        angles = [2 * math.pi * t * u / count for t in half]
        even = reduce(Phasor.plus, map(Phasor.scaled, sums, map(math.cos, angles)), x[0])
        odd = reduce(Phasor.plus, map(Phasor.scaled, gaps, map(math.sin, angles))).turned(sign)
        out[u], out[-u] = even.plus(odd), even.minus(odd)
    return out


@dataclass(frozen=True)
class LineTransform:
    """`work` has the shape (2, 2 * room), and `roots` holds the `n`th roots of unity."""

    work: Value
    roots: Value
    n: Value
    sign: int

    def __call__(self, half: Value) -> Value:
        """Transform that half of `work`, and give the half that has the result."""

        def stage(done: Value, half: Value) -> list[Value]:
            rest = self.n // done
            radix = ops.select(ops.eq(rest & 7, 0) & ops.ne(rest, 16), 8, next_radix(rest))
            unrolled = partial(self._unrolled_stage, done=done, half=half)
            for_radix(radix, unrolled, partial(self._any_stage, radix, done, half))
            return [done * radix, 1 - half]

        return build.while_(lambda done, _: done < self.n, [i64(1), half], stage)[1]

    def _unrolled_stage(self, radix: int, done: Value, half: Value) -> None:
        apart, other = self.n // radix, 1 - half
        blocks = apart // done

        def column(k: Value) -> None:
            twiddles = [Phasor.load(self.roots, k * blocks * t) for t in range(1, radix)]

            def one(block: Value) -> None:
                source, target = block * done + k, block * done * radix + k
                first, *rest = (
                    Phasor.load(self.work, half, source + apart * t) for t in range(radix)
                )
                for u, y in enumerate(
                    butterfly([first, *map(Phasor.times, rest, twiddles)], self.sign)
                ):
                    y.store(self.work, other, target + done * u)

            build.for_(blocks, (), one)

        build.for_(done, (), column)

    def _any_stage(self, radix: Value, done: Value, half: Value) -> None:
        """Each output is summed directly."""
        apart, length = self.n // radix, done * radix
        blocks = apart // done

        def output(block: Value, k: Value) -> None:
            source, step = block * done + k % done, k * blocks

            def term(t: Value, angle: Value, real: Value, imag: Value) -> list[Value]:
                x = Phasor.load(self.work, half, source + apart * t)
                total = x.times(Phasor.load(self.roots, angle)).plus(Phasor(real, imag))
                return [ops.wrap(angle + step - self.n, self.n), *total]

            zero = build.zero(self.work.array.element)
            _, *total = build.for_(radix, [i64(0), zero, zero], term)
            Phasor(*total).store(self.work, 1 - half, block * length + k)

        build.each([blocks, length], output, in_kernel=True)
