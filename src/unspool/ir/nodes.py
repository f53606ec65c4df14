"""The operations other than scalar arithmetic: checks, memory, control flow and history.

Indices, lengths and trip counts are i64. Code inside a `Parallel` is a *kernel*; the rest is *host*
code. A kernel has no `Parallel`, and no array among the results of an `If`, a `Loop` or a `Pop`,
so each array that it uses is either captured from the host or its own `Alloc`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar, dataclass_transform

from unspool.errors import Location, describe
from unspool.ir.core import FALSE, Block, Op, Primitive, Value, is_const

ENDLESS = 2**63 - 1  # The limit of a loop that only its stop flag ends.
MAX_DEPTH = 10_000  # How many calls of one recursion can be running at once.


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True)
class _DataclassOp(Op):
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, kw_only=True)(cls)


@dataclass(frozen=True)
class Failure:
    """An exception to raise at run time. `message` is a format string over the check's details."""

    kind: type[BaseException]
    message: str
    hint: str | None = None

    def exception(self, details: Sequence[object], at: Location | None) -> BaseException:
        return self.kind(describe(self.message.format(*details), at, hint=self.hint))


TOO_DEEP = Failure(
    RecursionError,
    f"maximum recursion depth exceeded: compiled code nests {MAX_DEPTH:,} calls",
    "make sure that the recursion ends, or write it as a loop",
)


class Check(_DataclassOp):
    """Raise `failure` unless the condition holds. Operands: the condition, then scalar details."""

    failure: Failure


class Index(_DataclassOp):
    """Operands (i, n): raise `failure` with those details unless -n <= i < n; give `wrap(i, n)`."""

    failure: Failure


class Print(_DataclassOp):
    """Write `template.format(*operands)` to standard output. The operands are scalars."""

    template: str


class Alloc(_DataclassOp):
    """A new array in C order. Operands: its lengths, none negative.

    On the host it lives while a handle to it does. In a kernel it lives to the end of its block,
    and its lengths are defined outside the kernel. `history` counts it against the budget.
    """

    zeroed: bool = False
    history: bool = False


class Dim(_DataclassOp):
    """The length of one axis of the operand."""

    axis: int
    pure: ClassVar[bool] = True


class Reshape(_DataclassOp):
    """The same C-order memory under other lengths. Operands: the array, then the lengths."""

    pure: ClassVar[bool] = True


class Retype(_DataclassOp):
    """The same array under a type that says less: lengths forgotten, or `strided` set."""

    pure: ClassVar[bool] = True


class Access(_DataclassOp):
    """An operation on one element. Its indices lie in [0, length): `Index` comes before it."""

    @property
    def array(self) -> Value:
        return self.operands[0]

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.operands[1 : 1 + self.array.array.rank]


class Load(Access):
    """Operands: the array, then its indices."""


class Write(Access):
    """Operands: the array, its indices, then a value."""

    @property
    def value(self) -> Value:
        return self.operands[-1]


class Store(Write):
    """Overwrite the element. In a kernel, no other iteration touches it."""


class AddTo(Write):
    """Add to the element. In a kernel other iterations may add to it too, if none reads it."""


class Accumulate(AddTo):
    """An `AddTo` made by differentiation. It type-checks only on a gradient array."""


class If(_DataclassOp):
    """Run the first block if the operand is true, else the second; give what it yields."""

    likely: bool = False  # A hint to cost models: the second block seldom runs.

    @property
    def condition(self) -> Value:
        return self.operands[0]


class Repeat(_DataclassOp):
    """What serial and parallel loops share."""

    @property
    def body(self) -> Block:
        return self.blocks[0]


@dataclass(frozen=True, eq=False)
class Carry:
    """One variable of a loop, at its four places."""

    init: Value
    param: Value
    next: Value
    result: Value


class Loop(Repeat):
    """The only serial loop. It counts k from 0 while k < limit, until a trip yields a true stop.

    Operands (limit, *inits); the body takes (k, *carried) and yields (stop, *carried); results
    (trips, *carried), where trips counts the bodies entered. A `descending` loop never stops
    early, and counts from limit - 1 down to 0; SIMD lanes run it aligned on k.
    """

    descending: bool = False

    @property
    def limit(self) -> Value:
        return self.operands[0]

    @property
    def counter(self) -> Value:
        return self.body.params[0]

    @property
    def stop(self) -> Value:
        return self.body.yields[0]

    @property
    def trips(self) -> Value:
        return self.results[0]

    @property
    def is_endless(self) -> bool:
        return self.stop is FALSE and is_const(self.limit, ENDLESS)

    @property
    def carries(self) -> list[Carry]:
        places = (self.operands, self.body.params, self.body.yields, self.results)
        return [Carry(*four) for four in zip(*places, strict=True)][1:]


class Parallel(Repeat):
    """Independent iterations over a grid, each index counting from 0. Extents may be negative.

    Operands (*extents, *inits); the body takes the indices and yields a term for each of the
    `reductions` (add, minimum or maximum); each result is its init combined with all its terms.
    """

    reductions: tuple[Primitive, ...] = ()

    @property
    def extents(self) -> tuple[Value, ...]:
        return self.operands[: len(self.body.params)]

    @property
    def inits(self) -> tuple[Value, ...]:
        return self.operands[len(self.body.params) :]


@dataclass(eq=False)
class Callee:
    """What a `Call` runs. It exists before its body does, so that it can call itself."""

    name: str
    body: Block = field(init=False)  # It sees nothing but its parameters.


class Call(_DataclassOp):
    """Run `callee` on the operands, and give what it yields. Arrays are passed by reference.

    Locations in a callee are relative to it: their chains of calls go on with that of the `Call`.
    A recursion past `MAX_DEPTH` raises `TOO_DEEP`.
    """

    callee: Callee


class Mode(Enum):
    """What a `Derive` takes as seeds, and what derivatives it gives."""

    FORWARD = "forward"  # A tangent for each input; one for each float yield.
    REVERSE = "reverse"  # A cotangent for each of the yields `of`; a gradient for each input.
    JACOBIAN = "jacobian"  # No seeds; a matrix for each of the yields `of`, and each input.


class Derive(_DataclassOp):
    """Run the block once on the inputs, and differentiate its yields by its parameters.

    Operands (*inputs, *seeds), all of floats; results (*yields, *derivatives). An array parameter
    is the input array itself. Whatever else the block uses is a constant to this derivative, though
    not to one around it. Seeds are not written, and the derivatives are new arrays in C order.
    """

    mode: Mode
    of: tuple[int, ...] = ()
    quiet: bool = False  # Whether it repeats a run whose prints the user has seen.

    @property
    def body(self) -> Block:
        return self.blocks[0]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands[: len(self.body.params)]

    @property
    def seeds(self) -> tuple[Value, ...]:
        return self.operands[len(self.body.params) :]

    @property
    def derivatives(self) -> tuple[Value, ...]:
        return self.results[len(self.body.yields) :]


class Custom(_DataclassOp):
    """Give the outputs of a helper, whose own gradient is stopped, a derivative by the user's rule.

    Operands (*inputs, *outputs) are float scalars and arrays; the arrays are fresh, and no input is
    written later. Results: the scalar outputs, unchanged. The block does not run with the program:
    it takes a cotangent for each output and then the results, and yields a gradient for each input,
    in its shape. It may read whatever is in scope, and writes only its own arrays.
    """

    @property
    def rule(self) -> Block:
        return self.blocks[0]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands[: len(self.rule.yields)]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.operands[len(self.rule.yields) :]

    @property
    def cotangents(self) -> tuple[Value, ...]:
        return self.rule.params[: len(self.outputs)]


class Slot:
    """Pairs the pushes and pops of one kind of record."""


class Push(_DataclassOp):
    """Put the operands on the tape as one record. The host has one tape, and so has an iteration.

    Pops mirror pushes under the same conditions and trip counts, so SIMD lanes can share one
    stack pointer. A record keeps its arrays alive.
    """

    slot: Slot


class Pop(_DataclassOp):
    """Take the newest record off the tape. A push of the same slot put it there."""

    slot: Slot


class HistoryUsed(_DataclassOp):
    """Bytes of history now held: on the host, the tape and `history` arrays; else, own tape."""


class HistoryBudget(_DataclassOp):
    """Bytes that `HistoryUsed` should not exceed. Both agree across lanes that share a tape."""


class Lockstep(_DataclassOp):
    """The greatest operand among the running lanes that share a tape; alone, the operand."""


class Reverse(_DataclassOp):
    """Reverse-mode code, before storage is decided. Its block takes its operands, the seeds.

    It reaches no forward value but through `Primal`, and loads only from gradient arrays, so it
    cannot see a value that has gone stale. `Mirror` says which trip's value is meant.
    """


class Mirror(_DataclassOp):
    """Starts reverse code that runs once for each run of `forward`. Operand: a loop's counter."""

    forward: Block


class Primal(_DataclassOp):
    """The forward value `of`, as it was in the run of its block that is being mirrored."""

    of: Value


class Replay(_DataclassOp):
    """Forward code run again inside reverse code, on arrays that were preserved for it."""
