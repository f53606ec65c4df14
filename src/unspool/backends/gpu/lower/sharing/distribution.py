"""Loop distribution, which frees the inner loops of a recurrence to run side by side.

loop(m, s) k:                      loop(m) k: terms[k] = loop: f(k)
    t = loop: f(k)          ->     loop(m, s) k: s = g(s, terms[k]); states[k] = s
    s = g(s, t)                    loop(m) k: loop: h(k, states[k])
    loop: h(k, s)
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from unspool.analysis.dependence import Dependences, only_adds
from unspool.analysis.reductions import Chain, combiner
from unspool.analysis.searches import search_in
from unspool.backends.gpu.lower.sharing import estimates
from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.core import (
    FALSE,
    Apply,
    Block,
    Const,
    Function,
    Op,
    Value,
    at,
    collect,
    emit,
    is_const,
)
from unspool.ir.traverse import Rewriter, captures, definitions, edited, outermost_loops, uses, walk
from unspool.ir.types import I64

Locations = Container[Location | None]
_Cut = tuple[list[Op], list[Op]]


def can_share(
    loop: nodes.Loop, kernel: nodes.Parallel, known: Dependences, fixed_order: Locations
) -> bool:
    """Whether its trips may run at once.

    They may add to one element if other iterations do, or if it is a gradient's or a temporary's.
    """
    if loop.location in fixed_order and any(value.scalar.is_float for value in loop.results):
        return False
    if uses_tape(loop):
        return False
    return known.trips_commute(loop, scatters=True) and all(
        array.array.gradient or known.is_local(kernel, array) or not known.owns(kernel, array)
        for array in known.shared_writes(loop)
    )


def uses_tape(loop: nodes.Loop) -> bool:
    return any(op.effects().tapes for op in walk(loop.body.ops))


def shareable_loops(function: Function, fixed_order: Locations) -> list[nodes.Loop]:
    """The outermost ones of its kernel that can be shared, and may be long enough for that."""
    kernel, known = kernel_of(function), Dependences(function)
    return [
        loop
        for loop in outermost_loops(kernel.body.ops)
        if can_share(loop, kernel, known, fixed_order)
        if not estimates.is_at_most([loop], estimates.LEAST_WORK)
    ]


def shareable_inner_loop(
    outer: nodes.Loop, kernel: nodes.Parallel, known: Dependences
) -> nodes.Loop | None:
    """The loop that does all the work of a shared one, so that its trips can be dealt out too."""
    inner = next((op for op in outer.body.ops if isinstance(op, nodes.Loop)), None)
    if inner is None or inner.limit in known.footprint(kernel).inside:
        return None
    for op in outer.body.ops:
        reads = isinstance(op, nodes.Load) and not known.footprint(outer).may_write(op.array)
        if not (op is inner or op.pure or reads or isinstance(op, nodes.Index | nodes.Check)):
            return None
    made, used = definitions(outer.body.ops), list(uses(outer))

    def without_zero(value: Value) -> Value:
        """A sum that was blocked ends by adding its part to its start."""
        op = made.get(value)
        if isinstance(op, Apply) and op.primitive is ops.add and used.count(value) == 1:
            terms = [term for term in op.operands if not is_const(term, 0)]
            return terms[0] if len(terms) == 1 else value
        return value

    def only_passes_on(total: nodes.Carry, part: nodes.Carry) -> bool:
        if combiner(outer, total) is not (combine := combiner(inner, part)):
            return False
        if total.next is part.result:
            return part.init is total.param
        is_neutral = is_const(part.init, 0) if combine is ops.add else isinstance(part.init, Const)
        last = made.get(total.next)
        if not isinstance(last, Apply) or last.primitive is not combine:
            return False
        return is_neutral and set(map(without_zero, last.operands)) == {total.param, part.result}

    if inner.trips in used or any(used.count(part.result) != 1 for part in inner.carries):
        return None
    matched = len(outer.carries) == len(inner.carries) and all(
        any(only_passes_on(total, part) for part in inner.carries) for total in outer.carries
    )
    return inner if matched and can_share(inner, kernel, known, ()) else None


def kernel_of(function: Function) -> nodes.Parallel:
    return next(op for op in function.body.ops if isinstance(op, nodes.Parallel))


def with_kernel_as(code: Sequence[Op], function: Function) -> Function:
    changed = edited(function.body.ops, lambda op: code if isinstance(op, nodes.Parallel) else [op])
    return replace(function, body=replace(function.body, ops=changed))


def distribute_loops(function: Function, fixed_order: Locations) -> Function:
    """Of a function that is one kernel, and arithmetic before it."""
    while (distributed := _distribute_one(function, fixed_order)) is not None:
        function = distributed
    return function


def _distribute_one(function: Function, fixed_order: Locations) -> Function | None:
    kernel, known = kernel_of(function), Dependences(function)
    for loop in outermost_loops(kernel.body.ops):
        if can_share(loop, kernel, known, fixed_order) or _only_searches(loop, known):
            continue
        if loop.stop is not FALSE or loop.limit in known.footprint(kernel).inside:
            continue
        if uses_tape(loop):
            continue
        for freed, cut in enumerate((_independent_head(loop), _dependent_tail(loop))):
            if not any(isinstance(op, nodes.Loop) for op in cut[freed]) or not cut[1 - freed]:
                continue
            if (
                not _keeps_dependences(loop, cut, known)
                or (handed := _handed_on(loop, cut)) is None
            ):
                continue
            with at(loop.location), collect() as outside:
                length = ops.maximum(loop.limit, 0)
                with collect() as code:
                    parts = _emit_apart(loop, cut, handed, length)
                replaced: dict[Op, list[Op]] = {loop: code}
                inner = edited(kernel.body.ops, replaced.get)
                changed = emit(replace(kernel, blocks=(replace(kernel.body, ops=inner),)))
            trial = with_kernel_as(outside, function)
            if can_share(parts[freed], changed, Dependences(trial), fixed_order):
                return trial
    return None


def _only_searches(loop: nodes.Loop, known: Dependences) -> bool:
    """Then a ranking shares it, with no array for its terms."""
    if not all(known.is_local(loop, array) for array in known.footprint(loop).written):
        return False
    search = search_in(loop, known)
    return search is not None and len(search.carries) == len(loop.carries)


def _independent_head(loop: nodes.Loop) -> _Cut:
    """It ends with the last inner loop that needs nothing from earlier trips."""
    head, late = [], set(loop.body.params[1:])
    is_open = True  # Operations with effects keep their order.
    for op in loop.body.ops:
        if late.isdisjoint(uses(op)) and (op.pure or is_open):
            head.append(op)
        else:
            late.update(op.results)
            is_open &= op.pure
    while head and not isinstance(head[-1], nodes.Loop):
        head.pop()
    return head, [op for op in loop.body.ops if op not in head]


def _dependent_tail(loop: nodes.Loop) -> _Cut:
    """It starts with the first inner loop on which no recurrence depends."""
    needed = {carry.next for carry in loop.carries if combiner(loop, carry) is None}
    tail: list[Op] = []
    is_open = True
    for op in reversed(loop.body.ops):
        if needed.isdisjoint(op.results) and (op.pure or is_open):
            tail.insert(0, op)
        else:
            needed.update(uses(op))
            is_open &= op.pure
    while tail and not isinstance(tail[0], nodes.Loop):
        tail.pop(0)
    return [op for op in loop.body.ops if op not in tail], tail


def _keeps_dependences(loop: nodes.Loop, cut: _Cut, known: Dependences) -> bool:
    """All trips of the first part are to come before any of the second."""
    first, second = (
        {op.array for op in walk(part) if isinstance(op, nodes.Access)} for part in cut
    )
    footprint, made = known.footprint(loop), definitions(cut[0])
    if any(value.is_array and value in made for value in captures(cut[1])):
        return False
    return all(
        footprint.is_only_route_to(array)
        and (
            array not in first & second
            or only_adds(footprint.accesses[array])
            or known.owns(loop, array)
        )
        for array in footprint.written
        if array not in footprint.inside
    )


def _handed_on(loop: nodes.Loop, cut: _Cut) -> dict[nodes.Carry, Value | None] | None:
    """The variables that the second part changes, and where the first leaves each that it uses.

    None if both parts use one that is no reduction.
    """
    later = definitions(cut[1])
    handed: dict[nodes.Carry, Value | None] = {}
    early, late = (set(captures(part)) for part in cut)
    for carry in loop.carries:
        if carry.next not in later:
            continue
        handed[carry] = None
        if carry.param in early or carry.param in loop.body.yields:
            chain = Chain(carry.param)
            chain.follow(Block((), tuple(cut[0]), ()))
            if combiner(loop, carry) is None or len(ends := chain.running & late) != 1:
                return None
            handed[carry] = ends.pop()
    return handed


def _emit_apart(
    loop: nodes.Loop, cut: _Cut, handed: Mapping[nodes.Carry, Value | None], length: Value
) -> list[nodes.Loop]:
    """Emit two loops that together give the results of one."""
    head, tail = cut
    later = {carry.param for carry in handed}
    first = [carry for carry in loop.carries if carry.param not in later]
    first += [
        nodes.Carry(c.init, c.param, end, c.result.fresh())
        for c, end in handed.items()
        if end is not None
    ]
    halfway = {carry.param: carry.result for carry in first}
    taken = [carry.param if end is None else end for carry, end in handed.items()]
    own = {*definitions(head), *loop.body.params[1:]}.difference(taken)
    arrays = {v: build.alloc(v.scalar, [length]) for v in captures(tail) if v in own}
    with collect(list(head)) as code:
        for value, array in arrays.items():
            build.store(array, [loop.counter], value)
    params, nexts = [carry.param for carry in first], [carry.next for carry in first]
    before = replace(
        loop,
        operands=(loop.limit, *(carry.init for carry in first)),
        blocks=(Block((loop.counter, *params), tuple(code), (FALSE, *nexts)),),
        results=(loop.trips, *halfway.values()),
    )

    def trip(k: Value, *variables: Value) -> Sequence[Value]:
        copier = Rewriter({value: build.load(array, [k]) for value, array in arrays.items()})
        copier.bind([loop.counter, *taken], [k, *variables])
        copier.run(tail)
        return [FALSE, *copier.map(carry.next for carry in handed)]

    after = replace(
        loop,
        operands=(loop.limit, *(halfway.get(carry.param, carry.init) for carry in handed)),
        blocks=(build.block(build.fresh([loop.counter, *taken]), trip),),
        results=(Value(I64), *(carry.result for carry in handed)),
    )
    return [emit(before), emit(after)]
