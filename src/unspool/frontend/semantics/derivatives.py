"""Calling a derivative: the function is traced on fresh values, as the block of a `Derive`.

The steps that make the `Derive` are those of a call from Python, so the two mean the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unspool import sparse_formats, trees
from unspool.analysis.effects import touched
from unspool.frontend import library
from unspool.frontend.flow import merging
from unspool.frontend.semantics import pytrees
from unspool.frontend.semantics.access import get_attribute
from unspool.frontend.semantics.callbacks import next_ticket
from unspool.frontend.semantics.pytrees import handle
from unspool.frontend.semantics.results import Result
from unspool.frontend.semantics.transformed import NamedArguments, Transformed
from unspool.frontend.symbolic.indexing import escaped
from unspool.frontend.symbolic.lists import is_dynamic
from unspool.frontend.symbolic.values import (
    ArrayValue,
    Bound,
    Intrinsic,
    Lazy,
    Number,
    Object,
    Operand,
    Struct,
    clock,
    integer,
    kind_of,
)
from unspool.frontend.symbolic.views import View
from unspool.frontend.variables import objects
from unspool.frontend.variables.state import Tracer, Unreachable
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import TRUE, Apply, Block, Function, Op, Value, collect, emit, emit_all
from unspool.ir.derivative_types import shaped_like
from unspool.ir.traverse import Rewriter, block_captures, definitions, python_calls
from unspool.ir.types import Array, holds_floats
from unspool.staging.steps import (
    DenseJacobian,
    Plan,
    Pullback,
    SparseJacobian,
    Step,
    Tangent,
    choose,
    in_words,
)
from unspool.structure import Leaf, Node, Structure, leaves


def call(
    cx: Tracer, derivative: Transformed, args: Sequence[Object], kwargs: Mapping[str, Object]
) -> Object:
    step, arguments = derivative.step, NamedArguments(cx, derivative.function, args, kwargs)
    assert isinstance(step, Step)
    if isinstance(step, SparseJacobian):
        hint = "call it from Python, or leave out `sparse=True`"
        raise cx.error("compiled code cannot take a sparse Jacobian or Hessian", hint)
    tangents = arguments.pop_tangents() if isinstance(step, Tangent) else None
    chosen = arguments.named(step.wrt, "wrt")
    structures = {name: pytrees.structure_of(cx, thing) for name, thing in chosen.items()}
    choice = choose(step.wrt, structures, cx.location)
    traced = _TracedCall(cx, arguments, chosen)
    if rows := _rows_to_copy(cx, arguments, traced.copied_by(step)):
        traced = _TracedCall(cx, arguments, chosen, rows)
    plan = step.apply(Plan(traced.function, traced.result.structure, cx.location), choice)
    if plan.pullback is not None:
        return traced.with_pullback(plan.pullback)
    shapes = [traced.shapes[traced.function.body.params[place]] for place in choice.places]
    seeds = _seeds(cx, tangents, choice.structure, shapes, "tangents") if plan.tangents else []
    if plan.tangents:
        primal = tuple(chosen.values()) if isinstance(step.wrt, tuple) else chosen[step.wrt]
        _require_patterns(cx, tangents, choice.structure, _patterns(cx, primal, choice.structure))
    return traced.derive(plan, seeds, derivative.memory)


def _rows_to_copy(cx: Tracer, arguments: NamedArguments, copied: Sequence[Value]) -> list[View]:
    """An iteration that copied all of a shared array would read the rows that others write."""
    views = {id(thing): thing for thing in arguments.given if isinstance(thing, View)}
    return [
        view
        for view in views.values()
        if cx.is_shared(view)
        and any(m.base in copied and view.rank < m.base.array.rank for m in view.maps)
    ]


class _TracedCall:
    """A call as a function of the leaves of the `chosen` arguments. It captures all else.

    The arguments `rows` go by value and result: it gets copies, which are written back.
    """

    def __init__(
        self,
        cx: Tracer,
        arguments: NamedArguments,
        chosen: Mapping[str, Object],
        rows: Sequence[View] = (),
    ) -> None:
        self.cx, self.result = cx, Result(cx, {})
        self.inputs: list[Value] = []
        self.params: list[Value] = []
        self.shapes: dict[Value, Values] = {}
        self.views: dict[Value, tuple[View, View]] = {}  # Of array arguments: as given, and whole.
        for row in rows:
            copy = cx.copy(row)
            self.views[handle(copy)] = (row, copy)
            arguments.substitute(row, copy)
        given = {
            name: pytrees.map_leaves(cx, v, self.parameter, name) for name, v in chosen.items()
        }
        before, birth = dict(cx.path.variables), next(clock)
        code: list[Op] = cx.new_path({}).ops
        try:
            with collect(code), cx.differentiating():
                self.result.structure = self.result.take(arguments.call(given), ())
        except Unreachable:
            self.run(code)
            raise
        for owner, name in merging.changed_keys(before, [cx.path], birth):
            if isinstance(owner, Struct) and is_dynamic(owner):
                reason = "a function that is differentiated here resizes an outer or a nested list"
                raise cx.error(reason, "use arrays, or flat lists that the function itself makes")
            reason = f"a function that is differentiated assigns `{name}`, which lives outside it"
            raise cx.error(reason, "return the new value instead")
        self.function = Function(
            "", Block(tuple(self.params), tuple(code), tuple(self.result.yields))
        )
        self.shapes |= self.result.shapes
        self.written = touched(code, nodes.Write)
        self.refuse_overlaps()

    def parameter(self, leaf: Operand, name: str) -> Object:
        given = leaf if isinstance(leaf, Number) else pytrees.whole(self.cx, leaf)
        param = Value(handle(given).type, name)
        self.inputs.append(handle(given))
        self.params.append(param if pytrees.is_float(leaf) else handle(given))
        if not pytrees.is_float(leaf):
            return leaf
        if isinstance(given, Number):
            self.shapes[param] = ()
            return Number(param, given.weak)
        assert isinstance(leaf, View)
        self.shapes[param], self.views[param] = given.shape, (leaf, given)
        return View.of(param, given.shape)

    def copied_by(self, step: Step) -> Sequence[Value]:
        """What `step` copies of the captured arrays, to run the function again from them."""
        if isinstance(step, Pullback):
            return list(block_captures(self.function.body))
        return self.written if isinstance(step, DenseJacobian) else ()

    def refuse_overlaps(self) -> None:
        """As in a call from Python: which of two names gets the gradient would be unclear."""
        arrays = [v for v in (*self.views, *block_captures(self.function.body)) if v.is_array]
        read = {*touched(self.function.body.ops, nodes.Load), *self.written}
        with collect():
            views = {v: self.views[v][0] if v in self.views else View.of(v) for v in arrays}
        for target in self.written:
            for other in (v for v in arrays if v is not target and v in read):
                if self.cx.overlaps(views[target], views[other]):
                    raise self.cx.error(
                        f"the function writes `{target.name}`, which may share memory with "
                        f"`{other.name}`, so it cannot be differentiated",
                        "pass a copy of one of them",
                    )

    def run(self, code: Sequence[Op]) -> None:
        """Emit the call itself."""
        for param, given in zip(self.params, self.inputs, strict=True):
            if param is not given and param.is_array:
                emit(nodes.Retype(operands=(given,), results=(param,)))
            elif param is not given:
                emit(Apply(primitive=ops.select, operands=(TRUE, given, given), results=(param,)))
        emit_all(code)

    def write_back(self) -> None:
        for param, (given, whole) in self.views.items():
            if param in self.written and whole is not given:
                library.assign(self.cx, given, whole)

    def derive(self, plan: Plan, seeds: Sequence[Value], memory: int | None) -> Object:
        """Emit the operations of `plan` themselves, since the tracer knows them by identity."""
        body = plan.function.body
        if self.written:  # A tangent may be one of those arrays, and counts as it is now.
            seeds = list(map(_copied, seeds))
        given = Rewriter(dict(zip(body.params, [*self.inputs, *seeds], strict=True)))
        *setup, op = body.ops
        assert isinstance(op, nodes.Derive)
        emit_all(setup)
        emit(replace(op, operands=given.map(op.operands), memory=memory, frozen=self.cx.is_frozen))
        self.write_back()
        inside = definitions([replace(op, results=())])
        models = [(value,) for value in op.body.yields] + shaped_like(op.mode, op.body, op.of)
        models_of = dict(zip(op.results, models, strict=True))

        def leaf(value: Value) -> Value | View:
            if not value.is_array or value not in models_of:  # Or a sparse matrix's own indices.
                return value
            lengths = enumerate(n for model in models_of[value] for n in self.shapes[model])
            return View.of(value, [build.dim(value, k) if n in inside else n for k, n in lengths])

        return pytrees.unflatten(plan.result, map(leaf, body.yields))

    def with_pullback(self, plan: Plan) -> Object:
        """The pullback is a closure over copies of all that the call used."""
        body = self.function.body
        captured = block_captures(body)
        saved = tuple(_held(_copied(value)) for value in (*self.inputs, *captured))
        calls_back = bool(python_calls(self.function))
        tickets = [integer(next_ticket())] if calls_back else []
        self.run(body.ops)
        self.write_back()
        shapes = tuple(
            tuple(map(integer, self.shapes[v])) for v in body.yields if holds_floats(v.type)
        )

        def pullback(
            cx: Tracer,
            saved: Sequence[Operand],
            shapes: Sequence[Sequence[Number]],
            tickets: Sequence[Number],
            patterns: Sequence[Object],
            cotangent: Object,
        ) -> Object:
            lengths = [tuple(length.value for length in shape) for shape in shapes]
            seeds = _seeds(cx, cotangent, self.result.structure, lengths, "cotangent")
            _require_patterns(cx, cotangent, self.result.structure, patterns)
            names = zip((*self.params, *captured), map(handle, saved), strict=True)
            given = [_copied(v) if name in self.written else v for name, v in names]
            copier = Rewriter(dict(zip(captured, given[len(self.params) :], strict=True)))
            arguments = [*given[: len(self.params)], *seeds]
            # Callbacks run again with the tickets that they had, and so are only replayed.
            later = [next_ticket(ticket.value) for ticket in tickets]
            gradients = copier.inline(plan.function.body, arguments)
            for ticket in later:
                next_ticket(ticket)
            return pytrees.unflatten(plan.result, iter(gradients))

        values = (View.of(v, self.shapes[v]) if v.is_array else v for v in body.yields)
        result = pytrees.unflatten(self.result.structure, values)
        patterns = _patterns(self.cx, result, self.result.structure)
        return result, Bound(Intrinsic(pullback), (saved, shapes, tuple(tickets), patterns))


def _held(value: Value) -> Operand:
    return View.of(value) if value.is_array else Number(value)


def _copied(value: Value) -> Value:
    return build.retype(build.dense_copy(value), value.array) if value.is_array else value


def _seeds(
    cx: Tracer, given: Object, structure: Structure, shapes: Sequence[Values], name: str
) -> list[Value]:
    """One for each float leaf of `structure`, whose shapes these are."""
    found = zip(_matched(cx, given, structure, name), shapes, strict=True)
    return [_seed(cx, thing, leaf, shape, path) for (thing, leaf, path), shape in found]


def _matched(
    cx: Tracer, given: Object, structure: Structure, path: str
) -> Iterator[tuple[Object, Leaf, str]]:
    if not _has_floats(structure):
        return
    given = objects.ready(cx, given)
    if isinstance(structure, Leaf):
        yield given, structure, path
        return
    assert isinstance(structure, Node)
    for key, child, part in zip(
        structure.keys, structure.children, _parts(cx, given, structure, path), strict=True
    ):
        yield from _matched(cx, part, child, trees.path_of(path, structure.cls, key))


def _has_floats(structure: Structure) -> bool:
    return any(holds_floats(leaf.type) for _, leaf in leaves(structure))


def _parts(cx: Tracer, given: Object, structure: Node, path: str) -> list[Object]:
    parts = pytrees.children(cx, given) or {}
    if issubclass(structure.cls, tuple | list) and len(parts) == len(structure.keys):
        parts = dict(zip(structure.keys, parts.values(), strict=True))
    if parts.keys() != set(structure.keys):
        reason = f"`{path}` must match {in_words(structure)}, and {kind_of(given)} does not"
        raise cx.error(reason, "give it the same parts")
    return [parts[key] for key in structure.keys]


def _patterns(cx: Tracer, thing: Object, structure: Structure) -> tuple[Object, ...]:
    """The format and the index arrays of each sparse matrix that takes a seed."""
    if not isinstance(structure, Node) or not _has_floats(structure):
        return ()
    parts = _parts(cx, thing := objects.ready(cx, thing), structure, "")
    if sparse_formats.is_sparse(structure.cls):
        return ((get_attribute(cx, thing, "format"), parts[1], parts[2]),)
    return sum(map(partial(_patterns, cx), parts, structure.children), ())


def _require_patterns(
    cx: Tracer, seed: Object, structure: Structure, patterns: Sequence[Object]
) -> None:
    for pair in zip(_patterns(cx, seed, structure), patterns, strict=True):
        cx.call(_require_pattern, *pair)


def _require_pattern(a: Any, b: Any) -> None:
    if not (a[0] == b[0] and np.array_equal(a[1], b[1]) and np.array_equal(a[2], b[2])):
        raise ValueError("a tangent or a cotangent must have the pattern of its sparse matrix")


def _seed(cx: Tracer, thing: Object, leaf: Leaf, shape: Values, path: str) -> Value:
    if isinstance(thing, tuple | list):
        thing = cx.call(np.array, thing)
    rank = thing.rank if isinstance(thing, ArrayValue) else 0
    if not isinstance(thing, Number | ArrayValue) or rank != len(shape):
        reason = f"`{path}` must be {in_words(leaf)}, not {kind_of(thing)}"
        raise cx.error(reason, "give it the shape of the value that it belongs to")
    if not isinstance(leaf.type, Array):
        return build.cast(thing.value if isinstance(thing, Number) else thing.at(()), leaf.type)
    for axis, length in enumerate(thing.shape if isinstance(thing, ArrayValue) else ()):
        message = escaped(f"axis {axis} of `{path}` must have length ")
        failure = nodes.Failure(ValueError, message + "{0}, not {1}")
        build.check(ops.eq(length, shape[axis]), failure, shape[axis], length)
    is_dense = isinstance(thing, View) and thing.whole and not handle(thing).array.strided
    if is_dense and handle(thing).array.element is leaf.type.element:
        return handle(thing)
    seed = cx.allocate(leaf.type.element, shape)
    source = (
        thing if isinstance(thing, Number) else Lazy(shape, thing.element, thing.at, thing.reads)
    )
    library.assign(cx, seed, source)
    return handle(seed)
