"""The form in which kernels reach a GPU target: IR over flat buffers, with nothing left to decide.

Besides the operations defined here and in `groups`, a kernel holds only `Apply` of any primitive,
`If`, ascending `Loop`, and `Load` and `Store` with one index, which is always in range. An index is
an i64, or an i32 below `SCRATCH_WORDS`. A loop counts in the integer type of its limit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from unspool.errors import Location
from unspool.ir import nodes
from unspool.ir.core import Block, Op, Primitive, Value
from unspool.ir.effects import NO_EFFECTS, Effects, Flow

GROUP_SIZE = 128
SCALAR_BYTES = 8  # Each scalar parameter starts at a multiple of this.
MOST_THREADS = 65_535 * GROUP_SIZE
# The most that `tape` and `locals` may hold. One more word for each thread still fits in an i32.
SCRATCH_WORDS = 2**31 - 2**24

Signature = dict[str, Any]  # JSON: see `Kernel.signature`.


@dataclass(frozen=True)
class Features:
    """What a target does natively. The lowering builds the rest from operations on u32."""

    narrow_buffers: bool  # Buffers of bools and of 8- and 16-bit integers.
    addresses: bool = False  # A buffer is only an address, so one more costs a launch nothing.
    caches: bool = False  # It has `CachedBuffer`, `CachedAdd`, `GroupRound` and `GroupExit`.
    host_floats: bool = True  # The host can compute floats. Version 1 of a manifest cannot.
    most_buffers: int | None = None  # Of a kernel, if its language sets a limit.


@dataclass(frozen=True, eq=False, kw_only=True)
class ThreadIndex(Op):
    """This thread's number in the whole launch, as an i64."""

    pure: ClassVar[bool] = True

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return NO_EFFECTS


class AtomicAdd(nodes.AddTo):
    """Add to the element atomically. On u32 it may have a result: the element as it was.

    `together` says that the threads of a subgroup are likely to name the same element. A target
    then tests whether they do, and if so adds their values up and issues one atomic.
    """

    together: bool = False


class CachedAdd(AtomicAdd):
    """It may wait in the cache of a `CachedBuffer`. It stands in a `GroupRound`."""


class GroupRound(nodes.If):
    """An iteration, if this thread has one. The whole group comes to it, and meets again after it.

    A kernel with rounds has no `Abort` outside them.
    """


class Cleanup(nodes.Parallel):
    """A kernel that runs even if an earlier one has failed. It relies on none of their checks.

    Between a `standby` that begins and one that ends, the host runs the first if it has to raise.
    Such pairs nest. The first has no work to do in its own place.
    """

    standby: Literal["begin", "end"] | None = None


class AtomicTake(nodes.Load):
    """Load a float32 element and leave zero in it, atomically."""

    def effects(self) -> Effects:
        return Effects(reads=self.operands[:1], stores=self.operands[:1])


class AtomicClaim(nodes.Write):
    """Store a u32 if the element is zero, atomically. A kernel gets it as a `CompareExchange`."""

    def effects(self) -> Effects:
        return Effects(reads=self.operands[:1], stores=self.operands[:1])


class CompareExchange(nodes.Write):
    """Operands (buffer, index, expected, desired), of u32; results (found, exchanged).

    It may fail even though it finds what it expected.
    """

    def effects(self) -> Effects:
        return Effects(reads=self.operands[:1], stores=self.operands[:1])


@dataclass(frozen=True, eq=False, kw_only=True)
class Abort(Op):
    """Run the kernel's `on_abort` with the operands, if there are any, and leave its body."""

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return Effects(raises=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupExit(Op):
    """If any thread's operand is true, the whole group ends at once, and skips `finish` too.

    Every thread runs it, before the group has done any work.
    """

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return Effects(raises=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class CachedBuffer(Op):
    """Give the group a cache for a buffer that the kernel only adds to, and takes samples from.

    Operands: the buffer, the size of the part that a group can reach, and a thread's least number
    of iterations. Every thread runs it.
    """

    terms: int  # About how many an iteration adds.

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return Effects(adds=self.operands[:1])


@dataclass(frozen=True)
class Buffer:
    """Device memory, seen as an array of one axis."""

    value: Value
    written: bool  # Also set on a buffer that may be the same memory as a written one.
    atomic: bool  # Whether an atomic operation names it. Loads and stores may do so too.
    aliased: bool  # Whether it may be the same memory as another buffer, with either written.


@dataclass(frozen=True)
class Kernel:
    """An entry point. Its three blocks all see `buffers` and `scalars`.

    Every thread runs `body`, which yields one term for each of `combiners`; a thread that aborts
    yields anything. If there are combiners, each group then combines its threads' terms, in a
    fixed order, and its first thread runs `finish` on the totals.

    Scalars and terms are numbers of 32 or 64 bits.
    """

    name: str
    location: Location | None
    group_size: int  # GROUP_SIZE, or 1 for serial work.
    buffers: tuple[Buffer, ...]
    scalars: tuple[Value, ...]
    privates: tuple[Value, ...]  # Each thread's uninitialised arrays: one axis, literal length.
    body: Block
    combiners: tuple[Primitive, ...]
    finish: Block
    on_abort: Block

    def signature(self) -> Signature:
        """What a host needs in order to launch this. Names are the user's, and may repeat."""
        return {
            "group_size": self.group_size,
            "source": self.location and str(self.location),
            "buffers": [
                {
                    "binding": binding,
                    "name": buffer.value.name,
                    "type": buffer.value.array.element.dtype.name,
                    "written": buffer.written,
                }
                for binding, buffer in enumerate(self.buffers)
            ],
            "scalars": [
                {"offset": SCALAR_BYTES * k, "name": value.name, "type": value.scalar.dtype.name}
                for k, value in enumerate(self.scalars)
            ],
        }
