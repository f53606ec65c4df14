"""Variable permutes: picking the lanes of a vector by numbers known only at run time."""

from __future__ import annotations

from unspool.backends.cpu.target import Target
from unspool.backends.llvm.instructions import convert, intrinsic, lane, shuffle, vector_of
from unspool.backends.llvm.values import Reg, literals, pure, spell
from unspool.ir.types import F32, I32, Scalar

# For so many 32-bit lanes. LLVM seldom finds these by itself.
_X86 = {
    4: ("x86.avx.vpermilvar.ps", F32),
    8: ("x86.avx2.permd", I32),
    16: ("x86.avx512.permvar.si.512", I32),
}


def permute(target: Target, value: Reg, picks: Reg) -> Reg:
    """`picks` has as many lanes as `value`, each an i32 in range."""
    scalar, lanes = value.scalar, value.lanes
    if lanes == 1 or value.number is not None:
        return value
    if scalar.bits < 32:
        return convert(permute(target, convert(value, I32), picks), scalar)
    if target.register_bits < 256:
        return vector_of([lane(value, lane(picks, k)) for k in range(lanes)])
    if scalar.bits == 32:
        name, element = _X86[lanes]
        return _recast(intrinsic(name, _recast(value, element), picks), scalar)
    words, places = _recast(value, I32), range(2 * lanes)
    if lanes * scalar.bits <= target.register_bits:
        both = shuffle(picks + picks, [k // 2 for k in places])
        return _recast(permute(target, words, both + literals(I32, [0, 1] * lanes)), scalar)
    low, high = (permute(target, shuffle(words, places[half::2]), picks) for half in (0, 1))
    return _recast(shuffle(low, [k // 2 + k % 2 * lanes for k in places], high), scalar)


def _recast(value: Reg, to: Scalar) -> Reg:
    """The same bits, as lanes of another type."""
    if value.scalar is to:
        return value
    lanes = value.lanes * value.scalar.bits // to.bits
    return pure(to, lanes, f"bitcast {value} to {spell(to, lanes)}", value)
