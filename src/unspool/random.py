"""Random numbers as pure functions of a seed and a counter.

There is no state, so parallel iterations and the replays of a derivative see the same draws, under
CPython and on every device. Give each draw its own counter, such as `path * steps + step`. Seeds
and counters are integers, taken modulo 2**64, or arrays of them, which broadcast.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It only adds,
rotates and xors 32-bit words, which every SIMD unit and GPU does at full speed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

__all__ = ["integers", "normal", "uniform"]

_Integers = SupportsIndex | NDArray[np.integer[Any]]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
# Each distribution has its own keys, so that one counter can serve a draw from each.
_UNIFORM_STREAM, _NORMAL_STREAM, _INTEGER_STREAM = 0, 0x9E3779B9, 0x7F4A7C15


@overload
def uniform(seed: int | np.integer[Any], counter: int | np.integer[Any]) -> float: ...
@overload
def uniform(seed: _Integers, counter: _Integers) -> Any: ...
def uniform(seed: _Integers, counter: _Integers) -> Any:
    """A float from the uniform distribution on [0, 1)."""
    return _broadcast(_uniform, float, seed, counter)


@overload
def normal(seed: int | np.integer[Any], counter: int | np.integer[Any]) -> float: ...
@overload
def normal(seed: _Integers, counter: _Integers) -> Any: ...
def normal(seed: _Integers, counter: _Integers) -> Any:
    """A float from the standard normal distribution."""
    return _broadcast(_normal, float, seed, counter)


def integers(seed: _Integers, counter: _Integers, low: _Integers, high: _Integers) -> Any:
    """An integer from `range(low, high)`, each as likely as any other."""
    return _broadcast(_integer, int, seed, counter, low, high)


def _broadcast(draw: Callable[..., Any], result: type, *arguments: Any) -> Any:
    def one(*numbers: SupportsIndex) -> Any:
        return draw(*map(operator.index, numbers))

    if any(isinstance(argument, np.ndarray) for argument in arguments):
        return np.vectorize(one, [result])(*arguments)
    return one(*arguments)


# The compiler compiles the functions below as they stand, so both run the same arithmetic.


def _word(number: int) -> int:
    """The low 32 bits. In compiled code this is a cast to uint32."""
    return number & 0xFFFFFFFF


def _threefry(seed: int, counter: int, stream: int) -> tuple[int, int]:
    first, second = _word(seed), _word(seed >> 32) ^ stream
    keys = (first, second, first ^ second ^ _KEY_PARITY)
    a, b = _word(_word(counter) + first), _word(_word(counter >> 32) + second)
    for group in (1, 2, 3, 4, 5):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = _word(a + b)
            b = (_word(b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = _word(a + keys[group % 3]), _word(b + keys[(group + 1) % 3] + group)
    return a, b


def _uniform(seed: int, counter: int) -> float:
    a, b = _threefry(seed, counter, _UNIFORM_STREAM)
    fraction = float(a >> 5) * 2.0**-27 + float(b >> 6) * 2.0**-53
    return fraction if fraction < 1.0 else 1.0 - 2.0**-24  # Only float32 can round up to 1.


def _normal(seed: int, counter: int) -> float:
    """Box and Muller's transform."""
    a, b = _threefry(seed, counter, _NORMAL_STREAM)
    fraction = (float(a) + 0.5) * 2.0**-32
    complement = (float(a ^ 0xFFFFFFFF) + 0.5) * 2.0**-32
    # In float32 a fraction near 1 loses the digits that its logarithm consists of.
    rounding = (fraction - 1.0) + complement
    radius = math.sqrt(2.0 * (rounding - math.log(fraction)))
    return radius * math.cos(float(b >> 1) * (math.pi * 2.0**-30))


def _integer(seed: int, counter: int, low: int, high: int) -> int:
    if not 0 < high - low < 2**62:
        raise ValueError("integers needs low < high, less than 2**62 apart")
    a, b = _threefry(seed, counter, _INTEGER_STREAM)
    return low + (int(a >> 1) << 32 | int(b)) % (high - low)
