"""What threads do together on an NVIDIA GPU: atomics, and reductions over a warp or a block."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_

from unspool.backends.gpu.kernel import GROUP_SIZE
from unspool.backends.llvm import flow, primitives
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import Symbol, bitcast, convert, intrinsic, load, store
from unspool.backends.llvm.values import Pointer, Reg, effect, literal, offset, pure, select
from unspool.ir import ops
from unspool.ir.core import Primitive
from unspool.ir.types import BOOL, F32, I32, I64, U32, U64

GLOBAL, _SHARED = Pointer("p", 64, 1), Pointer("p", 64, 3)

_WARP_SIZE = 32
_WHOLE_WARP = 2**_WARP_SIZE - 1
_ORDERING = 'syncscope("device") monotonic'
_CONVERGENT = "convergent nounwind"

_block_in_grid = Symbol("llvm.nvvm.read.ptx.sreg.ctaid.x", U32, ())
_active_lanes = Symbol("llvm.nvvm.activemask", U32, (), _CONVERGENT)
_lanes_matching = {
    type: Symbol(f"llvm.nvvm.match.any.sync.{type}", U32, (U32, type), _CONVERGENT)
    for type in (I32, I64)
}
_butterfly = Symbol("llvm.nvvm.shfl.sync.bfly.i32", U32, (U32, U32, I32, I32), _CONVERGENT)
_ballot = Symbol("llvm.nvvm.vote.ballot.sync", U32, (U32, BOOL), _CONVERGENT)
_barrier_or = Symbol("llvm.nvvm.barrier0.or", I32, (I32,), _CONVERGENT)
barrier = Symbol("llvm.nvvm.barrier0", None, (), _CONVERGENT)


def thread_in_block() -> Reg:
    return pure(U32, 1, "call i32 @llvm.nvvm.read.ptx.sreg.tid.x()")


def thread_index() -> Reg:
    return convert(_block_in_grid() * GROUP_SIZE + thread_in_block(), I64)


def is_first_of_block() -> Reg:
    return thread_in_block().eq(0)


def _is_first_of_warp() -> Reg:
    return (thread_in_block() & (_WARP_SIZE - 1)).eq(0)


def add_atomically(address: Reg, value: Reg) -> Reg:
    operation = "fadd" if value.scalar.is_float else "add"
    return effect(value.scalar, 1, f"atomicrmw {operation} {address}, {value} {_ORDERING}")


def take_atomically(address: Reg, left: float = 0.0) -> Reg:
    bits = bitcast(literal(F32, left), U32)
    return bitcast(effect(U32, 1, f"atomicrmw xchg {address}, {bits} {_ORDERING}"), F32)


def compare_and_swap(address: Reg, expected: Reg, desired: Reg) -> Reg:
    """Gives what was there."""
    code = current()
    pair = code.name()
    code.write(f"{pair} = cmpxchg {address}, {expected}, {desired} {_ORDERING} monotonic")
    return effect(desired.scalar, 1, f"extractvalue {{{desired.type}, i1}} {pair}, 0")


def any_of_block(condition: Reg) -> Reg:
    """It is a barrier too."""
    return _barrier_or(convert(condition, I32)).ne(0)


def lanes_with_company(key: Reg) -> Reg:
    """How many of the lanes that are here have the same key as another."""
    active = _active_lanes()
    alike = _lanes_matching[key.scalar](active, key)
    return intrinsic("ctpop", _ballot(active, intrinsic("ctpop", alike) > 1))


def add_together(keys: Sequence[Reg], addresses: Sequence[Reg], terms: Sequence[Reg]) -> None:
    """Add a power of two of terms, of one type. The addresses follow from the `keys`.

    If all lanes of the warp are here with the same keys, each address takes one atomic.
    """
    active = _active_lanes()
    agreeing = reduce(and_, (_lanes_matching[key.scalar](active, key) for key in keys))

    def once() -> None:
        address, total, span = _transposed_sums(addresses, terms, _WARP_SIZE)
        with flow.when((thread_in_block() & span - 1).eq(0)):
            add_atomically(address, total)

    def one_each() -> None:
        for address, term in zip(addresses, terms, strict=True):
            add_atomically(address, term)

    flow.if_(agreeing.eq(_WHOLE_WARP), once, one_each)


def _transposed_sums(
    addresses: Sequence[Reg], terms: Sequence[Reg], span: int
) -> tuple[Reg, Reg, int]:
    """Sum a power of two of terms over the warp. Each run of so many lanes gets one of the sums.

    At each step, half of the lanes take over one half of the terms, and the other half the rest.
    """
    if (half := len(terms) // 2) == 0:
        return addresses[0], _over_lanes(ops.add, terms[0], span), span
    upper = (thread_in_block() & span // 2).ne(0)
    kept = [
        select(upper, b, a) + _from_partner(select(upper, a, b), span // 2)
        for a, b in zip(terms[:half], terms[half:], strict=True)
    ]
    places = [select(upper, b, a) for a, b in zip(addresses[:half], addresses[half:], strict=True)]
    return _transposed_sums(places, kept, span // 2)


def _from_partner(value: Reg, distance: int) -> Reg:
    """The value in the lane whose number differs from this one's by the bit `distance`."""

    def exchanged(word: Reg) -> Reg:
        return _butterfly(_WHOLE_WARP, word, distance, _WARP_SIZE - 1)

    scalar = value.scalar
    if scalar.bits == 64:
        bits = bitcast(value, U64)
        low, high = (convert(exchanged(convert(half, U32)), U64) for half in (bits, bits >> 32))
        return bitcast(low | (high << 32), scalar)
    if scalar.is_float:
        return bitcast(exchanged(bitcast(value, U32)), scalar)
    return convert(exchanged(convert(value, U32)), scalar)


def _over_lanes(combiner: Primitive, value: Reg, span: int = _WARP_SIZE) -> Reg:
    for distance in (span >> step for step in range(1, span.bit_length())):
        value = primitives.apply(combiner, [value, _from_partner(value, distance)], value.scalar)
    return value


def shared_memory(name: str, size: int) -> Reg:
    """So many bytes for the whole block, aligned for vectors."""
    definition = f"@{name} = internal addrspace(3) global [{size} x i8] undef, align 16"
    current().module.entities[name] = definition
    return Reg(_SHARED, 1, f"@{name}")


def gather_warps(name: str, combiners: Sequence[Primitive], terms: Sequence[Reg]) -> Reg:
    """Leave each warp's totals in shared memory, and wait until the whole block has."""
    shared = shared_memory(name, len(terms) * GROUP_SIZE // _WARP_SIZE * I64.bytes)
    totals = [_over_lanes(combiner, term) for combiner, term in zip(combiners, terms, strict=True)]
    with flow.when(_is_first_of_warp()):
        first = convert(thread_in_block() >> 5, I64) * len(terms)
        for k, total in enumerate(totals):
            store(offset(shared, I64, first + k), total)
    barrier()
    return shared


def block_totals(shared: Reg, combiners: Sequence[Primitive], terms: Sequence[Reg]) -> list[Reg]:
    """Combine what `gather_warps` left."""
    totals = []
    for k, (combiner, term) in enumerate(zip(combiners, terms, strict=True)):
        places = range(k, len(terms) * GROUP_SIZE // _WARP_SIZE, len(terms))
        total, *others = (load(term.scalar, offset(shared, I64, place)) for place in places)
        for other in others:
            total = primitives.apply(combiner, [total, other], term.scalar)
        totals.append(total)
    return totals
