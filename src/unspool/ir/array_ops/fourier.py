"""The discrete Fourier transform along some axes, for any lengths.

It is linear, and its transpose is the transform with the other sign, so it keeps no history.

On the host an axis takes one or more passes. Each is a Stockham stage with a large radix, whose
butterflies are the iterations of a parallel loop and are themselves FFTs. So many short lines take
one pass, and a long one is Bailey's four-step algorithm. A GPU takes passes of small `butterflies`.
A length with a large prime factor becomes a convolution of a longer, smooth length, by Bluestein's
algorithm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from unspool.ir import build, ops
from unspool.ir.array_ops.bluestein import (
    chirp_at,
    convolution_length,
    phasor_at,
    serial_transform,
    unchirped,
)
from unspool.ir.array_ops.butterflies import ButterflyPass, radix_for
from unspool.ir.array_ops.operation import ArrayOperation, Derivatives, Windows
from unspool.ir.array_ops.stockham import (
    LineTransform,
    Phasor,
    is_unrolled,
    next_radix,
    root_of_unity,
)
from unspool.ir.array_ops.windows import Window
from unspool.ir.build import Values, i64
from unspool.ir.core import FALSE, TRUE, Value
from unspool.ir.types import Scalar

LARGEST_PRIME = 31  # Of a smooth length. Past this, the convolution is less work.
# The longest butterfly. The plain loops may run on any device. A CPU wants few passes over memory.
PLAIN_RADIX, CPU_RADIX = 32, 4096
_SPLIT_RADIX = 1024  # Of a line that takes several passes anyway, so that it stays in cache.
_LONG_STEP = 100  # From here on, most groups of SIMD lanes hold lines that lie side by side.
_FEWEST_LINES = 32  # That a pass should have, to fill a CPU's lanes and threads.


@dataclass(frozen=True)
class Fourier(ArrayOperation):
    """out[k] = sum of x[j] * exp(sign * 2j * pi * j * k / n) / n**power, along each of the `axes`.

    The last axis of its operands holds the real and imaginary parts. No `n` is 0, and `power` is
    0, 0.5 or 1.
    """

    axes: tuple[int, ...]
    sign: int = -1
    power: float = 0.0
    adds: bool = False

    def shapes(self, inputs: Windows) -> Sequence[tuple[Scalar, Values]]:
        return [(inputs[0].element, inputs[0].shape)]

    def numpy(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        z = np.ascontiguousarray(inputs[0], np.float64).view(np.complex128)[..., 0]
        for axis in self.axes:
            z = np.fft.fft(z, axis=axis) if self.sign < 0 else np.fft.ifft(z, None, axis, "forward")
        z = z / math.prod(z.shape[axis] for axis in self.axes) ** self.power
        return [np.stack([z.real, z.imag], -1)]

    def body(self, inputs: Windows, outputs: Windows, in_kernel: bool) -> None:
        if in_kernel:
            self._serially(inputs[0], outputs[0])
        else:
            self._in_passes(inputs[0], outputs[0], partial(_by_lines, most=PLAIN_RADIX))

    def filling(self) -> Fourier:
        return replace(self, adds=False) if self.adds else self

    def with_libraries(self, inputs: Windows, outputs: Windows) -> None:
        self._in_passes(inputs[0], outputs[0], partial(_by_lines, most=CPU_RADIX))

    def on_gpu(self, inputs: Windows, outputs: Windows) -> None:
        self._in_passes(inputs[0], outputs[0], _by_butterflies)

    def forward(
        self, inputs: Windows, outputs: Windows, tangents: Derivatives, into: Derivatives
    ) -> None:
        if tangents[0] and into[0]:
            replace(self, adds=True).emit([tangents[0]], [into[0]])

    def transpose(
        self, inputs: Windows, outputs: Windows, cotangents: Derivatives, into: Derivatives
    ) -> None:
        replace(self, sign=-self.sign).forward(outputs, inputs, cotangents, into)

    def _scale(self, size: Value, element: Scalar) -> Value:
        size = build.cast(size if self.power else i64(1), element)
        return 1.0 / (size if self.power == 1 else ops.sqrt(size))

    def _deliver(self, output: Window, read: Callable[[Values], Phasor], in_kernel: bool) -> None:
        write = output.add_to if self.adds else output.store

        def element(*at: Value) -> None:
            for index, part in enumerate(read(at)):
                write((*at, i64(index)), part)

        build.each(output.shape[:-1], element, in_kernel)

    def _serially(self, source: Window, output: Window) -> None:
        for axis in self.axes:
            source = serial_transform(source, axis, self.sign, LARGEST_PRIME)
        scale = self._scale(build.product([output.shape[a] for a in self.axes]), output.element)
        self._deliver(output, lambda at: phasor_at(source, at).scaled(scale), in_kernel=True)

    def _in_passes(self, source: Window, output: Window, method: _Method) -> None:
        shape = source.shape[:-1]
        layouts = [
            (build.product(shape[:axis]), shape[axis], build.product(shape[axis + 1 :]))
            for axis in sorted(self.axes, reverse=True)  # The last axis has the unit stride.
        ]

        def along(k: Value, data: Value) -> list[Value]:
            layout = layouts[0]
            for place, other in enumerate(layouts[1:], 1):
                a, b, c = (
                    ops.select(ops.eq(k, place), *v) for v in zip(other, layout, strict=True)
                )
                layout = a, b, c
            lines = _Lines(data, *layout)
            target = _Destination(result, self._scale(lines.n, lines.element))
            _any_length(lines, target, self.sign, method)
            return [result]

        first = _flattened(source)
        alike = output.array.array.gradient == first.array.gradient
        is_direct = output.is_whole() if alike and not self.adds else FALSE
        result = _flat_or(is_direct, output, lambda: _buffer(first, build.product(shape)))
        # One loop serves all the axes, so that its kernels are compiled once.
        build.for_(len(layouts), [first], along)
        build.if_(
            ~is_direct,
            lambda: self._deliver(
                output, lambda at: Phasor.load(result, build.flat_index(at, shape)), False
            ),
        )


def _buffer(like: Value, count: Value) -> Value:
    """Room for so many complex numbers, in an array that can take the place of `like`."""
    type = like.array
    return _unsized(build.alloc(type.element, (2 * count,), gradient=type.gradient))


def _unsized(array: Value) -> Value:
    return build.retype(array, replace(array.array, shape=(None,)))


def _table(element: Scalar, n: Value, entry: Callable[[Value], Phasor]) -> Value:
    table = build.alloc(element, (2 * n,))
    build.parallel([n], lambda k: entry(k).store(table, k))
    return table


def _flat_or(is_whole: Value, window: Window, other: Callable[[], Value]) -> Value:
    """The window's own memory along one axis, or else another array."""

    def flat() -> list[Value]:
        return [_unsized(build.reshape(window.array, [build.product(window.shape)]))]

    return other() if is_whole is FALSE else build.if_(is_whole, flat, lambda: [other()])[0]


def _flattened(source: Window) -> Value:
    """Its elements in C order."""
    shape = source.shape[:-1]

    def copied() -> Value:
        data = _buffer(source.array, build.product(shape))
        build.over(
            shape, lambda *at: phasor_at(source, at).store(data, build.flat_index(at, shape))
        )
        return data

    return _flat_or(source.is_whole(), source, copied)


class _Destination(NamedTuple):
    """Where the transform of an axis goes, and the factor that it takes on the way.

    It may be the data itself: a pass that is the only one writes each line where it read it.
    """

    array: Value
    scale: Value

    def only_if(self, condition: Value, count: Value) -> _Destination:
        """Otherwise a new array of so many numbers."""
        one = build.cast(i64(1), self.scale.scalar)
        return _Destination(
            *build.if_(condition, lambda: self, lambda: [_buffer(self.array, count), one])
        )


class _Lines(NamedTuple):
    """`data` has the shape (outer, n, inner), flattened. The lines run along its middle axis."""

    data: Value
    outer: Value
    n: Value
    inner: Value

    @property
    def element(self) -> Scalar:
        return self.data.array.element

    @property
    def slab(self) -> Value:
        return self.n * self.inner

    def at(self, slab: Value, place: Value) -> Phasor:
        return Phasor.load(self.data, slab * self.slab + place)

    def tabulated(
        self, entry: Callable[[Value, Value], Phasor], into: Value | None = None
    ) -> Value:
        """Data of this shape. `entry` takes a slab and a place in it."""
        size = self.slab
        data = _buffer(self.data, self.outer * size) if into is None else into
        build.parallel([self.outer, size], lambda i, j: entry(i, j).store(data, i * size + j))
        return data


_Method = Callable[[_Lines, _Destination, int], None]  # Transforms a smooth length, with this sign.


def _any_length(lines: _Lines, target: _Destination, sign: int, method: _Method) -> None:
    """One loop makes the transform of a smooth length, or the two of Bluestein's algorithm."""
    n, inner, element = lines.n, lines.inner, lines.element
    smooth, room = convolution_length(n, LARGEST_PRIME)
    count = ops.select(smooth, 0, lines.slab)
    chirp = _table(element, count, lambda place: chirp_at(place // inner, n, sign, element))
    # One slab more holds the filter, so that the same passes transform it.
    padded = lines._replace(outer=lines.outer + 1, n=room)

    def spread(slab: Value, place: Value) -> Phasor:
        def weighted(at: Value, weigh: Callable[[Phasor], Phasor]) -> Values:
            zero = build.zero(element)
            return build.if_(
                at < lines.slab, lambda: weigh(Phasor.load(chirp, at)), lambda: [zero] * 2
            )

        return Phasor(
            *build.if_(
                slab < lines.outer,
                lambda: weighted(place, lambda weight: weight.times(lines.at(slab, place))),
                lambda: weighted(
                    ops.minimum(place, padded.slab + inner - 1 - place), Phasor.conjugate
                ),
            )
        )

    def convolve(turn: Value, data: Value, slabs: Value) -> list[Value]:
        given = _Lines(data, slabs, ops.select(smooth, n, room), inner)
        into = target.only_if(smooth, slabs * given.slab)
        method(given, into, sign)
        spectra = given._replace(data=into.array, outer=lines.outer)

        def filtered(slab: Value, place: Value) -> Phasor:
            """Conjugated before and after, the same transform is the inverse one."""
            return spectra.at(slab, place).times(spectra.at(lines.outer, place)).conjugate()

        more = ops.eq(turn, 0) & ~smooth
        data = build.if_(more, lambda: [spectra.tabulated(filtered)], lambda: [spectra.data])[0]
        return [data, lines.outer]

    first = build.if_(
        smooth, lambda: [lines.data, lines.outer], lambda: [padded.tabulated(spread), padded.outer]
    )
    data, _ = build.for_(ops.select(smooth, i64(1), 2), first, convolve)

    def gathered(slab: Value, place: Value) -> Phasor:
        convolved = padded._replace(data=data).at(slab, place)
        return unchirped(convolved, chirp, place, room).scaled(target.scale)

    lines._replace(outer=ops.select(smooth, 0, lines.outer)).tabulated(gathered, target.array)


def _by_butterflies(lines: _Lines, target: _Destination, sign: int) -> None:
    n, count, element = lines.n, lines.outer * lines.slab, lines.element
    roots = _table(element, n, lambda k: root_of_unity(k, n, sign, element))

    def one_pass(_: Value, done: Value, data: Value) -> list[Value]:
        radix = radix_for(n // done, count)
        is_last = ops.eq(done * radix, n)
        into = target.only_if(is_last, count)
        shape = lines.outer, n, lines.inner
        ButterflyPass(data, into.array, shape, roots, done, into.scale, sign).emit(radix)
        return [~is_last, done * radix, into.array]

    # The only pass may write where it reads, so threads that share a butterfly need a copy.
    shares = ops.eq(radix_for(n, count), n) & ~is_unrolled(n)
    (first,) = build.if_(shares, lambda: [lines.tabulated(lines.at)], lambda: [lines.data])
    build.while_(lambda more, *_: more, [TRUE, i64(1), first], one_pass)


def _by_lines(lines: _Lines, target: _Destination, sign: int, most: int) -> None:
    n, count = lines.n, lines.outer * lines.slab
    limit = ops.minimum(ops.maximum(count // _FEWEST_LINES, 32), most)
    limit = ops.select(n > limit, ops.minimum(limit, _SPLIT_RADIX), limit)

    def one_pass(_: Value, done: Value, data: Value) -> list[Value]:
        def can_grow(radix: Value) -> Value:
            rest = n // (done * radix)
            return (rest > 1) & (radix * next_radix(rest) <= limit)

        (radix,) = build.while_(can_grow, [i64(1)], lambda r: [r * next_radix(n // (done * r))])
        is_last = ops.eq(done * radix, n)
        into = target.only_if(is_last, count)
        _pass(lines._replace(data=data), into, done, radix, sign, most)
        return [~is_last, done * radix, into.array]

    build.while_(lambda more, *_: more, [TRUE, i64(1), lines.data], one_pass)


def _pass(
    lines: _Lines, target: _Destination, done: Value, radix: Value, sign: int, most: int
) -> None:
    """Join each `radix` transforms of length `done` into one."""
    element, n, inner = lines.element, lines.n, lines.inner
    roots = _table(element, radix, lambda k: root_of_unity(k, radix, sign, element))
    apart, close = n // radix * inner, done * inner  # Of the inputs, and of the outputs.

    def butterfly(line: Value) -> None:
        work = build.alloc(element, (2, 2 * most))

        def fetch(t: Value, place: Value) -> None:
            build.store(work, (0, t), build.load(lines.data, (place,)))

        def twiddle(t: Value) -> None:
            turn = root_of_unity(k * t, done * radix, sign, element)
            Phasor.load(work, i64(0), t).times(turn).store(work, i64(0), t)

        _along(line, apart, radix, fetch)
        # Times `radix`, SIMD code does not bet that lanes share `k`, and so divides only once.
        k = line * radix % (close * radix) // (inner * radix)
        build.for_(ops.select(done > 1, radix, 0), (), twiddle)
        half = LineTransform(work, roots, radix, sign)(i64(0))

        def put(u: Value, place: Value) -> None:
            build.store(target.array, (place,), build.load(work, (half, u)) * target.scale)

        _along(line, close, radix, put)

    build.parallel([lines.outer * apart], butterfly)


def _along(line: Value, step: Value, count: Value, visit: Callable[[Value, Value], None]) -> None:
    """Visit one line of data whose shape is (any, count, step).

    `visit` takes the place of each real number in the line, and in the data.

    Its start has two spellings. From the first, SIMD code bets that lines lie side by side, and
    divides at each access if they do not. From the second it gathers, which along a row it can do
    for several elements at once.
    """
    column = line % step

    def walk(start: Value) -> None:
        def parts(t: Value) -> None:
            for part in range(2):
                visit(2 * t + part, 2 * (start + step * t) + part)

        build.for_(count, (), parts)

    build.if_(
        (step >= _LONG_STEP) | ops.eq(step & 15, 0),
        lambda: walk((line - column) * count + column),
        lambda: build.if_(
            ops.eq(step, 1),
            lambda: build.for_(2 * count, (), lambda t: visit(t, 2 * line * count + t)),
            lambda: walk(line * count - column * (count - 1)),
        ),
    )
