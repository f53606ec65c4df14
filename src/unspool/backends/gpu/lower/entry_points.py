"""The three kinds of kernel: a parallel loop, the second pass of its reductions, serial work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from unspool.backends.gpu import words
from unspool.backends.gpu.groups import cooperates
from unspool.backends.gpu.kernel import (
    GROUP_SIZE,
    MOST_THREADS,
    Abort,
    AtomicAdd,
    AtomicTake,
    Buffer,
    Cleanup,
    CompareExchange,
    GroupExit,
    GroupRound,
    Kernel,
)
from unspool.backends.gpu.lower.contention import atomics, scatters
from unspool.backends.gpu.lower.narrowing import bounded, narrowed
from unspool.backends.gpu.lower.parameters import KernelParameters, ProgramContext, Source, widened
from unspool.backends.gpu.lower.thread import Thread, thread_index
from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Op, Primitive, Value, collect, emit
from unspool.ir.traverse import uses, walk
from unspool.ir.types import I64, U32, U64
from unspool.passes.loops.blocked_sums import float32_sums, in_blocks

_NOTHING = Block((), (), ())


@dataclass(frozen=True)
class KernelLaunch:
    """A kernel, and the source of each of its buffers and scalars."""

    kernel: Kernel
    buffers: list[Source]
    scalars: list[Source]


def serial_kernel(
    context: ProgramContext, code: Sequence[Op], outputs: Sequence[Value]
) -> KernelLaunch:
    """One thread runs `code`, and leaves each of `outputs` in a cell."""
    thread = Thread(context, code, serial=True, atomics={})

    def body() -> None:
        thread.stop_if_failed()
        thread.enter()
        thread.run(code)
        thread.leave()
        for k, output in enumerate(outputs):
            words.write(thread.state, _result_cell(thread.parameters, k), thread[output])

    location = next((op.location for op in code if op.location), None)
    return _thread_launch("serial", location, thread, build.block((), body), (), _NOTHING)


def parallel_kernel(
    context: ProgramContext,
    prologue: Sequence[Op],
    loop: nodes.Parallel,
    parts: Sequence[Value] = (),
) -> KernelLaunch:
    """Thread t runs the pure `prologue`, then iterations t, t + threads, t + 2 * threads, ...

    With `parts`, an array for each result, a group adds its totals to its own element of each.
    """
    thread = Thread(context, [*prologue, loop], serial=False, atomics=atomics(context, loop))
    types = [result.scalar for result in loop.results]

    def iteration(flat: Value) -> Sequence[Value]:
        def natural(number: Value, least: int = 0) -> Value:
            return thread.if_moderate(loop, bounded(number, least, nodes.ENDLESS), least)

        indices = build.unflatten(natural(flat), [natural(thread[n], 1) for n in loop.extents])
        return thread.inline(loop.body, list(map(natural, indices)))

    def body() -> Sequence[Value]:
        cached = scatters(loop, context.forms, context.aliases) if context.features.caches else []
        if cached:  # A group that starts after a failure need not clear its caches.
            emit(GroupExit(operands=(thread.has_failed(),)))
        elif not isinstance(loop, Cleanup):
            thread.stop_if_failed()
        thread.enter()
        thread.run(prologue)
        for scatter in cached:
            thread.cache(scatter)
        starts = [
            ops.select(ops.eq(thread.index, 0), thread[init], build.neutral(combiner, init.scalar))
            for combiner, init in zip(loop.reductions, loop.inits, strict=True)
        ]
        totals = _share_of_iterations(thread, loop, starts, iteration)
        return [build.cast(total, widened(total.scalar)) for total in totals]

    def finish(*totals: Value) -> None:
        def leave_partials() -> None:
            group = thread_index() // GROUP_SIZE
            for k, total in enumerate(totals):
                words.write(*_partial(thread.parameters, group, k, len(totals)), total)

        alone = thread.parameters.scalar("threads") <= GROUP_SIZE
        build.if_(alone, lambda: _leave_results(thread.parameters, totals), leave_partials)

    def deposit(*totals: Value) -> None:
        for array, total in zip(parts, totals, strict=True):
            _add_to_part(thread.parameters, context.variable(array), total)

    totals = [Value(widened(type)) for type in types]
    ending = build.block(totals, deposit if parts else finish) if types else _NOTHING
    main = build.block((), body)
    return _thread_launch("parallel", loop.location, thread, main, loop.reductions, ending)


def combining_kernel(loop: nodes.Parallel) -> KernelLaunch:
    """One group combines the partial results that the groups of `loop` left, in a fixed order."""
    parameters, combiners = KernelParameters(), loop.reductions
    types = [widened(result.scalar) for result in loop.results]

    def body() -> Sequence[Value]:
        index, groups = thread_index(), bounded(parameters.scalar("groups"), 1, MOST_THREADS)

        def trip(k: Value, *totals: Value) -> Sequence[Value]:
            group = k * GROUP_SIZE + index
            places = [_partial(parameters, group, j, len(types)) for j in range(len(types))]
            terms = [words.read(*place, type) for place, type in zip(places, types, strict=True)]
            return _combine(combiners, totals, terms)

        trips = _rounded_up(groups - index, GROUP_SIZE)
        return build.for_(trips, list(map(build.neutral, combiners, types)), trip)

    finish = build.block(list(map(Value, types)), lambda *last: _leave_results(parameters, last))
    blocks = (build.block((), body), finish, _NOTHING)
    return _launch("combine", None, GROUP_SIZE, parameters, blocks, combiners)


def _share_of_iterations(
    thread: Thread,
    kernel: nodes.Parallel,
    starts: Sequence[Value],
    iteration: Callable[[Value], Sequence[Value]],
) -> Sequence[Value]:
    index, parameters = thread.index, thread.parameters
    remainder = bounded(parameters.scalar("remainder"), 0, MOST_THREADS)
    extra = build.cast(index < remainder, I64)
    rounds = thread.if_moderate(kernel, parameters.scalar("rounds"))
    threads, trips = thread.threads, ops.select(index < thread.threads, rounds + extra, 0)
    if cooperates(kernel.body.ops):  # Its groups are whole, whatever number the host has chosen.
        threads = bounded(parameters.scalar("groups"), 1, MOST_THREADS // GROUP_SIZE) * GROUP_SIZE
        count = thread.if_moderate(kernel, rounds * thread.threads + parameters.scalar("remainder"))
        trips = (count - index + threads - 1) // threads

    def trip(k: Value, *totals: Value) -> Sequence[Value]:
        return _combine(kernel.reductions, totals, iteration(k * threads + index))

    def round(k: Value, *totals: Value) -> Sequence[Value]:
        arms = build.block((), lambda: trip(k, *totals)), Block((), (), totals)
        return emit(
            GroupRound(operands=(k < trips,), blocks=arms, results=build.fresh(totals))
        ).results

    # In rounds, all threads of a group make as many trips as its first.
    count = rounds + build.cast(index & -GROUP_SIZE < remainder, I64) if thread.cached else trips
    with collect() as made:
        totals = build.for_(count, starts, round if thread.cached else trip)
    (loop,) = made
    assert isinstance(loop, nodes.Loop)
    if sums := float32_sums(loop):
        return in_blocks(loop, sums)[1:]
    emit(loop)
    return totals


def _rounded_up(count: Value, power_of_two: int) -> Value:
    return (count + (power_of_two - 1)) >> (power_of_two.bit_length() - 1)


def _combine(
    combiners: Sequence[Primitive], totals: Sequence[Value], terms: Sequence[Value]
) -> list[Value]:
    return [combine(a, b) for combine, a, b in zip(combiners, totals, terms, strict=True)]


def _result_cell(parameters: KernelParameters, k: int) -> Value:
    return parameters.scalar("result", k, name=f"result{k}_cell")


def _leave_results(parameters: KernelParameters, totals: Sequence[Value]) -> None:
    for k, total in enumerate(totals):
        words.write(parameters.buffer("state"), _result_cell(parameters, k), total)


def _add_to_part(parameters: KernelParameters, variable: str, total: Value) -> None:
    """A group beyond the end of the array has had no iterations."""
    parts = parameters.buffer("array", variable, element=total.scalar, name="parts")
    length, group = parameters.scalar("length", variable, 0), thread_index() // GROUP_SIZE
    build.if_(
        group < length, lambda: build.store(parts, [group], build.load(parts, [group]) + total)
    )


def _partial(parameters: KernelParameters, group: Value, k: int, count: int) -> tuple[Value, Value]:
    return parameters.buffer("partials"), (group * count + k) * words.CELL_WORDS


def _thread_launch(
    kind: str,
    location: Location | None,
    thread: Thread,
    body: Block,
    combiners: Sequence[Primitive],
    finish: Block,
) -> KernelLaunch:
    report = [Value(U32, "site"), *(Value(U64, "detail") for _ in range(thread.details))]
    reports = any(isinstance(op, Abort) and op.operands for op in walk(body.ops))
    blocks = (body, finish, build.block(report, thread.report) if reports else _NOTHING)
    may_alias = thread.context.aliases.may_alias
    overlapping = [
        (storage.buffer, other.buffer)
        for a, storage in thread.storages.items()
        for b, other in thread.storages.items()
        if a is not b and may_alias(a, b)
    ]
    size = 1 if thread.serial else GROUP_SIZE
    return _launch(
        kind,
        location,
        size,
        thread.parameters,
        blocks,
        combiners,
        thread.privates,
        overlapping,
        thread.large,
    )


def _launch(
    kind: str,
    location: Location | None,
    group_size: int,
    parameters: KernelParameters,
    blocks: tuple[Block, Block, Block],
    combiners: Sequence[Primitive],
    privates: Sequence[Value] = (),
    overlapping: Sequence[tuple[Value, Value]] = (),
    large: Collection[Value] = (),
) -> KernelLaunch:
    """Keep the parameters that the code uses, and note how it uses each buffer."""
    body, finish, on_abort = (narrowed(block, large) for block in blocks)
    outermost = [*body.ops, *finish.ops, *on_abort.ops]
    used = {*body.yields, *(value for op in outermost for value in uses(op))}
    writes = [op for op in walk(outermost) if isinstance(op, nodes.Write | AtomicTake)]
    written = {op.array for op in writes}
    atomic = {op.array for op in writes if isinstance(op, AtomicAdd | AtomicTake | CompareExchange)}
    aliased = {a for a, b in overlapping if a in written or b in written}
    kept = parameters.among(used)
    buffers = [(source, value) for source, value in kept if value.is_array]
    scalars = [(source, value) for source, value in kept if not value.is_array]
    kernel = Kernel(
        name=kind,
        location=location,
        group_size=group_size,
        buffers=tuple(
            Buffer(b, b in written or b in aliased, b in atomic, b in aliased) for _, b in buffers
        ),
        scalars=tuple(value for _, value in scalars),
        privates=tuple(privates),
        body=body,
        combiners=tuple(combiners),
        finish=finish,
        on_abort=on_abort,
    )
    return KernelLaunch(
        kernel, [source for source, _ in buffers], [source for source, _ in scalars]
    )
