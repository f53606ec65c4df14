"""The operations other than scalar arithmetic: checks, memory, control flow and history.

Indices, lengths and trip counts are i64. Code inside a `Parallel` is a *kernel*; the rest is *host*
code. In traced IR the two can do the same. After `legalize_kernels` a kernel has no `Parallel`, and
no array among the results of an `If`, a `Loop` or a `Pop`, so each array that it uses is either
captured from the host or its own `Alloc`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import compress, islice
from typing import TYPE_CHECKING, ClassVar, SupportsInt, cast, dataclass_transform

from unspool.errors import Location, describe
from unspool.ir.core import FALSE, Apply, Block, Op, Primitive, Value, is_const
from unspool.ir.effects import NO_EFFECTS, Effects, Flow, Via, arrays_among, pairwise
from unspool.ir.types import rank_of

if TYPE_CHECKING:
    from unspool.foreign import PythonCall
    from unspool.ir.array_ops import ArrayOperation

ENDLESS = 2**63 - 1  # The limit of a loop that only its stop flag ends.
MAX_DEPTH = 10_000  # How many calls of one recursion can be running at once.
LIST_ROWS = 1024  # The room that a list in a kernel has at first.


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
    selectors: int = 0  # How many of the last details are trips, for `Location.chosen`.

    def exception(self, details: Sequence[object], at: Location | None) -> BaseException:
        if at is not None and self.selectors:
            at = at.chosen([int(cast(SupportsInt, trip)) for trip in details[-self.selectors :]])
        return self.kind(describe(self.message.format(*details), at, hint=self.hint))


TOO_DEEP = Failure(
    RecursionError,
    f"maximum recursion depth exceeded: compiled code nests {MAX_DEPTH:,} calls",
    "make sure that the recursion ends, or write it as a loop",
)


class Unlikely(Apply):
    """A comparison that is seldom true, so that a loop is worth a version for when it is false."""


class Check(_DataclassOp):
    """Raise `failure` unless the condition holds. Operands: the condition, then scalar details."""

    failure: Failure

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return Effects(raises=True)


class Index(_DataclassOp):
    """Operands (i, n): raise `failure` with those details unless -n <= i < n; give `wrap(i, n)`."""

    failure: Failure

    def flows(self) -> Sequence[Flow]:
        return [(Via.COMPUTE, self.result, self.operands)]

    def effects(self) -> Effects:
        return Effects(raises=True)


class Print(_DataclassOp):
    """Write `template.format(*operands)` to standard output. The operands are scalars."""

    template: str

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return Effects(prints=True)


class Callback(_DataclassOp):
    """Let CPython fill new arrays. Operands: a ticket, the `inputs`, then the outputs.

    All the arrays are in C order. `issue_tickets` sets the ticket and the `number`, which is the
    place of `call` among the `python_calls` of the traced function.
    """

    call: PythonCall
    inputs: int
    number: int | None = None

    @property
    def sides(self) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
        """The inputs and the outputs."""
        return self.operands[1 : 1 + self.inputs], self.operands[1 + self.inputs :]

    def flows(self) -> Sequence[Flow]:
        inputs, outputs = self.sides
        return [(Via.COMPUTE, output, (self.operands[0], *inputs)) for output in outputs]

    def effects(self) -> Effects:
        return Effects(*self.sides, raises=True, prints=not self.call.pure)


class Suspend(_DataclassOp):
    """Make a coroutine of the function. Only the CPU has it, once, outside any other operation.

    Operands: the parameter `history`, a parameter for each result, and then values to show.
    With a history of 0 the call ends here, and raises a `Suspension` that shows those values. A
    call with that suspension's history starts here, and one with -1 runs through. The results are
    the parameters as the call that goes on from here has them. No other operation uses those.
    """

    @property
    def received(self) -> tuple[Value, ...]:
        return self.operands[1 : 1 + len(self.results)]

    @property
    def shown(self) -> tuple[Value, ...]:
        return self.operands[1 + len(self.results) :]

    def flows(self) -> Sequence[Flow]:
        pairs = zip(self.results, self.received, strict=True)
        return [(Via.VIEW if new.is_array else Via.COMPUTE, new, (old,)) for new, old in pairs]

    def effects(self) -> Effects:
        return Effects(reads=arrays_among(self.shown), raises=True, prints=True)


class NextTicket(_DataclassOp):
    """The ticket that the next `Callback` would get. With an operand, it gets that one instead."""

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return Effects(prints=True)


class Alloc(_DataclassOp):
    """A new array in C order. Operands: its lengths, none negative.

    On the host it lives while a handle to it does. In a legal kernel it lives to the end of its
    block, and its lengths are defined outside the kernel. `history` counts it against the budget.
    """

    zeroed: bool = False
    history: bool = False
    stack: bool = False  # A hint: its rows are used from the first upwards, and mostly few.
    elastic: bool = False  # A variant may give it more rows, once it has raised `ListOverflow`.
    placeholder: bool = False  # Nothing looks at its lengths or its elements.

    def flows(self) -> Sequence[Flow]:
        return [(Via.SHAPE, self.result, self.operands)]

    def effects(self) -> Effects:
        return Effects(allocates=self.results)


class Dim(_DataclassOp):
    """The length of one axis of the operand."""

    axis: int
    pure: ClassVar[bool] = True

    def flows(self) -> Sequence[Flow]:
        return [(Via.SHAPE, self.result, self.operands)]

    def effects(self) -> Effects:
        return NO_EFFECTS


class Reshape(_DataclassOp):
    """The same C-order memory under other lengths. Operands: the array, then the lengths.

    In finished code they need not fit, if it stands before a loop that then makes no use of it.
    """

    pure: ClassVar[bool] = True

    def flows(self) -> Sequence[Flow]:
        array, lengths = self.operands[:1], self.operands[1:]
        return [(Via.VIEW, self.result, array), (Via.SHAPE, self.result, lengths)]

    def effects(self) -> Effects:
        return NO_EFFECTS


class Retype(_DataclassOp):
    """The same array under a type that says less: lengths forgotten, or `strided` set."""

    pure: ClassVar[bool] = True

    def flows(self) -> Sequence[Flow]:
        return [(Via.VIEW, self.result, self.operands), (Via.SHAPE, self.result, self.operands)]

    def effects(self) -> Effects:
        return NO_EFFECTS


class Access(_DataclassOp):
    """An operation on one element. Its indices lie in [0, length): `Index` comes before it."""

    @property
    def array(self) -> Value:
        return self.operands[0]

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.operands[1 : 1 + self.array.array.rank]


class Load(Access):
    """Operands: the array, then its indices.

    One that is `placing` reads the table of a list whose arrays lie in one pool. A row of the table
    has an offset and then a shape, and the arrays of different rows do not overlap.
    """

    placing: bool = False

    def flows(self) -> Sequence[Flow]:
        result, operands = self.results[0], self.operands
        return (Via.COMPUTE, result, operands[:1]), (Via.ADDRESS, result, operands[1:])

    def effects(self) -> Effects:
        return Effects(reads=self.operands[:1])


class Write(Access):
    """Operands: the array, its indices, then a value."""

    @property
    def value(self) -> Value:
        return self.operands[-1]

    def flows(self) -> Sequence[Flow]:
        array, operands = self.operands[0], self.operands
        return (Via.COMPUTE, array, operands[-1:]), (Via.ADDRESS, array, operands[1:-1])


class Store(Write):
    """Overwrite the element. In a kernel, no other iteration touches it."""

    def effects(self) -> Effects:
        return Effects(stores=self.operands[:1])


class AddTo(Write):
    """Add to the element. In a kernel other iterations may add to it too, if none reads it."""

    def effects(self) -> Effects:
        return Effects(adds=self.operands[:1])


class Accumulate(AddTo):
    """An `AddTo` made by differentiation. It type-checks only on a gradient array."""


class ArrayOp(_DataclassOp):
    """An entry of `ir.array_ops`, such as the matrix product, on windows of arrays.

    Operands: the arrays of the inputs and then of the outputs, and then the numbers that place a
    window of each of the `ranks` in them. `array_ops.windows_of` takes them apart.
    """

    operation: ArrayOperation
    ranks: tuple[int, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands[: len(self.ranks) - self.operation.outputs]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.operands[len(self.inputs) : len(self.ranks)]

    def flows(self) -> Sequence[Flow]:
        numbers = self.operands[len(self.ranks) :]
        return [
            *((Via.COMPUTE, output, self.inputs) for output in self.outputs),
            *((Via.ADDRESS, output, numbers) for output in self.outputs),
        ]

    def effects(self) -> Effects:
        if self.operation.adds:
            return Effects(reads=self.inputs, adds=self.outputs)
        return Effects(reads=self.inputs, stores=self.outputs)


class Routine(_DataclassOp):
    """Call a routine of BLAS or LAPACK. Only finished host code for the CPU has these.

    Operands: an estimate of its work, then its arguments. An array is followed by the indices of
    the element whose address is passed. `written` says which of the arrays it changes.
    """

    name: str
    written: tuple[bool, ...]

    @property
    def arguments(self) -> list[tuple[Value, tuple[Value, ...]]]:
        rest = iter(self.operands[1:])
        return [(value, tuple(islice(rest, rank_of(value.type)))) for value in rest]

    def flows(self) -> Sequence[Flow]:
        return [(Via.COMPUTE, array, self.operands) for array in self.effects().stores]

    def effects(self) -> Effects:
        arrays = arrays_among(self.operands)
        return Effects(reads=arrays, stores=tuple(compress(arrays, self.written)))


class If(_DataclassOp):
    """Run the first block if the operand is true, else the second; give what it yields."""

    likely: bool = False  # A hint to cost models: the second block seldom runs.
    equivalent: bool = False  # Whether the blocks differ only in how they round.
    # Whether the first block only copies the arrays of an append-only list into longer ones.
    grows_list: bool = False

    @property
    def condition(self) -> Value:
        return self.operands[0]

    def flows(self) -> Sequence[Flow]:
        merges = pairwise(Via.COPY, self.results, *(arm.yields for arm in self.blocks))
        return [(Via.CONTROL, self, self.operands), *merges]

    def effects(self) -> Effects:
        return NO_EFFECTS


class Flush(If):
    """The last operation of a loop with blocked sums, each of which is a part plus a total.

    Both blocks yield (*parts, *totals). The first moves each part into its total, and runs once in
    `TRIPS` trips; the second changes nothing. Both give the same sums, so either may always run.
    Without results, it moves the elements of an array to an array of totals, after a launch.
    """

    TRIPS: ClassVar[int] = 256  # A float32 sum of so many like terms is right to 4e-6.

    in_time: bool = False  # Whether it is sure to run before an element has had many more.

    @property
    def before(self) -> dict[Value, Value]:
        """For each result, the part or total that it comes from."""
        return dict(zip(self.results, self.blocks[1].yields, strict=True))

    @property
    def pairs(self) -> list[tuple[Value, Value]]:
        """Each part and its total, as they are before."""
        values = self.blocks[1].yields
        return list(zip(values, values[len(values) // 2 :], strict=False))


class Repeat(_DataclassOp):
    """What serial and parallel loops share."""

    @property
    def counters(self) -> tuple[Value, ...]:
        return self.body.params if isinstance(self, Parallel) else self.body.params[:1]

    @property
    def counts(self) -> tuple[Value, ...]:
        """The limit of a serial loop, or the extents of a parallel one."""
        return self.operands[: len(self.counters)]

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
    rolled: bool = False  # A hint: it was made to save code, so unrolling would undo that.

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

    def flows(self) -> Sequence[Flow]:
        carried = self.body.params[1:]
        return [
            (Via.CONTROL, self, (self.limit, self.stop)),
            *pairwise(Via.COPY, carried, self.operands[1:], self.body.yields[1:]),
            *pairwise(Via.COPY, self.results[1:], carried),
        ]

    def effects(self) -> Effects:
        return Effects(raises=self.is_endless)


class Parallel(Repeat):
    """Independent iterations over a grid, each index counting from 0. Extents may be negative.

    Operands (*extents, *inits); the body takes the indices and yields a term for each of the
    `reductions` (add, minimum or maximum); each result is its init combined with all its terms.

    An `unproven` loop is as the user wrote it. It means what running the iterations in order does,
    and `resolve_races` has yet to make them independent.
    """

    reductions: tuple[Primitive, ...] = ()
    unproven: bool = False

    @property
    def extents(self) -> tuple[Value, ...]:
        return self.operands[: len(self.body.params)]

    @property
    def inits(self) -> tuple[Value, ...]:
        return self.operands[len(self.body.params) :]

    def flows(self) -> Sequence[Flow]:
        totals = pairwise(Via.COMPUTE, self.results, self.inits, self.body.yields)
        return [(Via.CONTROL, self, self.extents), *totals]

    def effects(self) -> Effects:
        return NO_EFFECTS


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

    def flows(self) -> Sequence[Flow]:
        """What holds whatever the callee does. `analysis.summaries` looks into it, for both."""
        arrays, handles = arrays_among(self.operands), arrays_among(self.results)
        return [
            *((Via.COMPUTE, target, self.operands) for target in self.results + arrays),
            *((Via.VIEW, handle, arrays + handles[:k]) for k, handle in enumerate(handles)),
        ]

    def effects(self) -> Effects:
        arrays, made = arrays_among(self.operands), arrays_among(self.results)
        return Effects(arrays, arrays, arrays, allocates=made, raises=True, prints=True)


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
    memory: int | None = None  # The budget for history that the user gave this derivative.
    frozen: bool = False  # Whether it is in code that no derivative around it passes through.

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

    def flows(self) -> Sequence[Flow]:
        params, yields = self.body.params, self.body.yields
        inputs = zip(params, self.inputs, strict=True)
        return [
            *((Via.VIEW if p.is_array else Via.COPY, p, (given,)) for p, given in inputs),
            *pairwise(Via.COPY, self.results[: len(yields)], yields),
            *((Via.COMPUTE, derivative, self.operands + yields) for derivative in self.derivatives),
        ]

    def effects(self) -> Effects:
        return Effects(
            reads=arrays_among(self.seeds),
            observes=arrays_among(self.inputs + self.body.yields),
            allocates=arrays_among(self.derivatives),
        )


def may_reverse(op: Op) -> bool:
    return isinstance(op, Derive) and op.mode is not Mode.FORWARD


class Custom(_DataclassOp):
    """Give the outputs of a helper, whose own gradient is stopped, a derivative by rules.

    Operands (*inputs, *outputs) are float scalars and arrays; the arrays are fresh, and no input is
    written later. Results: the scalar outputs, unchanged. The blocks do not run with the program.
    The first takes a cotangent for each output and then the results, and yields a gradient for each
    input, in its shape. The second, if there is one, takes a tangent for each input and then the
    results, and yields one for each output. They may read whatever is in scope, and write only
    their own arrays.
    """

    # Whether the blocks are a linear map and its transpose that are constant to every derivative.
    linear: bool = False
    by_user: bool = False  # A user's rule may not be linear in its seeds, as when it clips them.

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

    def flows(self) -> Sequence[Flow]:
        scalars = [output for output in self.outputs if not output.is_array]
        derived = self.results + arrays_among(self.outputs)
        return [
            *pairwise(Via.VALUE_ONLY, self.results, scalars),
            *((Via.DERIVATIVE_ONLY, target, self.inputs) for target in derived),
        ]

    def effects(self) -> Effects:
        observed = arrays_among(self.operands + sum((rule.yields for rule in self.blocks), ()))
        return Effects(observes=observed, derives=arrays_among(self.outputs))


class Slot:
    """Pairs the pushes and pops of one kind of record."""


class Push(_DataclassOp):
    """Put the operands on the tape as one record. The host has one tape, and so has an iteration.

    Pops mirror pushes under the same conditions and trip counts, so SIMD lanes can share one
    stack pointer. A record keeps its arrays alive.
    """

    slot: Slot

    def flows(self) -> Sequence[Flow]:
        return [(Via.COPY, (self.slot, k), (value,)) for k, value in enumerate(self.operands)]

    def effects(self) -> Effects:
        return Effects(tapes=True)


class Pop(_DataclassOp):
    """Take the newest record off the tape. A push of the same slot put it there."""

    slot: Slot

    def flows(self) -> Sequence[Flow]:
        return [(Via.COPY, value, ((self.slot, k),)) for k, value in enumerate(self.results)]

    def effects(self) -> Effects:
        return Effects(tapes=True)


class HistoryUsed(_DataclassOp):
    """Bytes of history now held: on the host, the tape and `history` arrays; else, own tape."""

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return Effects(tapes=True)


class HistoryBudget(_DataclassOp):
    """Bytes that `HistoryUsed` should not exceed. Both agree across lanes that share a tape."""

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return Effects(tapes=True)


class Lockstep(_DataclassOp):
    """The greatest operand among the running lanes that share a tape; alone, the operand."""

    def flows(self) -> Sequence[Flow]:
        return [(Via.COMPUTE, self.result, self.operands)]

    def effects(self) -> Effects:
        return Effects(tapes=True)


class Once(_DataclassOp):
    """Run the block on the operands, and give what it yields."""

    def flows(self) -> Sequence[Flow]:
        (body,) = self.blocks
        return pairwise(Via.COPY, body.params + self.results, self.operands + body.yields)

    def effects(self) -> Effects:
        return NO_EFFECTS


class Reverse(Once):
    """Reverse-mode code, before storage is decided. Its block takes its operands, the seeds.

    It reaches no forward value but through `Primal`, and loads only from gradient arrays, so it
    cannot see a value that has gone stale. `Mirror` says which trip's value is meant.
    """


class Mirror(_DataclassOp):
    """Starts reverse code that runs once for each run of `forward`. Operand: a loop's counter."""

    forward: Block

    def flows(self) -> Sequence[Flow]:
        return ()

    def effects(self) -> Effects:
        return NO_EFFECTS


class Primal(_DataclassOp):
    """The forward value `of`, as it was in the run of its block that is being mirrored."""

    of: Value

    def flows(self) -> Sequence[Flow]:
        # Reverse code is analysed apart from the forward code, so `of` counts as given.
        return ()

    def effects(self) -> Effects:
        return NO_EFFECTS


class Replay(Once):
    """Forward code run again inside reverse code, on arrays that were preserved for it."""
