"""A pass of Stockham's FFT for a GPU: each thread has one butterfly, which it keeps in registers.

The radix is 4, or a prime factor. Only data that fills the device anyway takes radix 8, which
saves passes over memory. A prime with no butterfly of its own has a thread for each output.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from unspool.ir import build, ops
from unspool.ir.array_ops.stockham import Phasor, butterfly, for_radix, next_radix
from unspool.ir.build import i64
from unspool.ir.core import Value

_ENOUGH_THREADS = 2**17


def radix_for(rest: Value, count: Value) -> Value:
    """Of the next pass over `count` numbers, whose lines have a factor of `rest` to go."""
    eight = ops.eq(rest & 7, 0) & (count >= 8 * _ENOUGH_THREADS)
    return ops.select(eight, 8, ops.minimum(next_radix(rest), rest))


@dataclass(frozen=True)
class ButterflyPass:
    """Joins transforms of length `done`, along the middle axis of data of shape (outer, n, inner).

    `roots` holds the `n`th roots of unity. What goes to `target` is multiplied by `scale`.
    """

    source: Value
    target: Value
    shape: tuple[Value, Value, Value]
    roots: Value
    done: Value
    scale: Value
    sign: int

    def emit(self, radix: Value) -> None:
        for_radix(radix, self._by_butterflies, partial(self._by_outputs, radix))

    def _places(self, thread: Value, radix: Value) -> tuple[Value, Value, Value]:
        """A butterfly's first input and first output, and its place in the shorter transforms."""
        _, n, inner = self.shape
        apart, close = n // radix * inner, self.done * inner
        column = thread % close
        first_input = thread + thread // apart * (apart * (radix - 1))
        return first_input, (thread - column) * radix + column, column // inner

    def _by_butterflies(self, radix: int) -> None:
        outer, n, inner = self.shape
        apart, blocks = n // radix * inner, n // (self.done * radix)

        def one(thread: Value) -> None:
            source, target, k = self._places(thread, i64(radix))
            first, *rest = (Phasor.load(self.source, source + apart * t) for t in range(radix))
            twiddles = (Phasor.load(self.roots, k * blocks * t) for t in range(1, radix))
            for u, y in enumerate(
                butterfly([first, *map(Phasor.times, rest, twiddles)], self.sign)
            ):
                y.scaled(self.scale).store(self.target, target + self.done * inner * u)

        build.parallel([outer * apart], one)

    def _by_outputs(self, radix: Value) -> None:
        outer, n, inner = self.shape
        apart, blocks = n // radix * inner, n // (self.done * radix)

        def one(u: Value, thread: Value) -> None:
            source, target, k = self._places(thread, radix)
            step = (k + self.done * u) * blocks

            def term(t: Value, angle: Value, real: Value, imag: Value) -> list[Value]:
                x = Phasor.load(self.source, source + apart * t)
                total = x.times(Phasor.load(self.roots, angle)).plus(Phasor(real, imag))
                return [ops.wrap(angle + step - n, n), *total]

            zero = build.zero(self.scale.scalar)
            _, *total = build.for_(radix, [i64(0), zero, zero], term)
            Phasor(*total).scaled(self.scale).store(self.target, target + self.done * inner * u)

        build.parallel([radix, outer * apart], one)
