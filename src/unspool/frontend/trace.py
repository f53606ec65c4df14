"""The front end's entry point: from a Python function and its arguments' types to IR."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from unspool.errors import CompileError, Location
from unspool.frontend.complexes import lower_complex
from unspool.frontend.evaluation import expressions, statements
from unspool.frontend.library.sign_checks import defer_sign_checks
from unspool.frontend.procedures.append_only import mark_append_only
from unspool.frontend.procedures.guesses import check_guesses
from unspool.frontend.procedures.list_items import check_list_items
from unspool.frontend.semantics import calls
from unspool.frontend.semantics.lists import passed
from unspool.frontend.semantics.results import Result
from unspool.frontend.semantics.updates import FieldUpdates, updates_of
from unspool.frontend.symbolic.assumptions import Assumptions, Need, Restart
from unspool.frontend.symbolic.values import Object
from unspool.frontend.syntax.signatures import read_signature
from unspool.frontend.variables.captures import History, adopt
from unspool.frontend.variables.state import Tracer
from unspool.ir.core import Block, Function, Value, at
from unspool.ir.types import Scalar
from unspool.ir.verifier import Level, verify, verifying
from unspool.labelled import Caveat
from unspool.packed_lists import ListUse, Route
from unspool.structure import Leaf, Structure

_FRAMES = 1_000  # Added to Python's recursion limit while tracing.
_histories: WeakKeyDictionary[object, History] = WeakKeyDictionary()


@dataclass(frozen=True)
class Trace:
    """A function as IR, and the conditions under which that IR is right.

    The IR takes the leaves of the arguments and then the captured values, which come from globals,
    closures and defaults. Leaves are numbered in that order. It yields the leaves of `result`.
    """

    function: Function
    result: Structure
    captures: tuple[tuple[str, Leaf], ...]  # The user's name and the type of each.
    # The captured values as they are now, or None if code or a type has changed since tracing.
    captured: Callable[[], tuple[Any, ...] | None]
    lengths: tuple[tuple[int, int, int], ...]  # (leaf, axis, length) that are compiled in.
    # The counter of each loop written with `parallel`, and the index that the user sees.
    parallels: Mapping[Value, Value]
    # The parts of the result that are an argument itself: their way into `result`, and its name.
    returned: Mapping[tuple[int, ...], str]
    needs_order: bool  # Whether the IR would differ for another order of derivative.
    caveats: tuple[Caveat, ...]  # Where the labels of an argument could change the answer.
    updates: FieldUpdates | None  # The IR yields their values after the result.
    lists: tuple[ListUse, ...]  # Those that were passed as a struct of arrays.


def trace(
    function: Callable[..., Any],
    parameters: Mapping[str, Structure],
    shapes: Sequence[tuple[int, ...]],
    precision: Scalar,
    order: int = 0,
    can_pack: Callable[[Route], bool] = lambda route: False,
    unrolls: bool = False,
) -> Trace:
    """`parameters` follows the signature; `shapes` has an example for each leaf, () if a number.

    `order` is how many times the result will be differentiated. `can_pack` says whether a part of
    an argument is a list that could be passed another way. With `unrolls`, every recursion and
    list that can be unrolled is, however long that makes the code.
    """
    history = History()
    with contextlib.suppress(TypeError):  # Not every callable can be a key.
        history = _histories.setdefault(getattr(function, "__func__", function), history)
    assumptions, start = Assumptions(), _start_of(function)
    for need in (Need.FIXED_LISTS, Need.FIXED_DEPTHS) if unrolls else ():
        assumptions.remember(need, [None])
    while True:
        assumptions.begin_trace()
        cx = _Evaluator(precision, order, assumptions, start, history)
        cx.parameters.can_pack = can_pack
        try:
            with _deep_stack():
                return _attempt(cx, function, parameters, shapes)
        except Restart:
            continue
        except RecursionError:
            hint = "name some of its parts, or move them into helpers"
            raise CompileError("this function is nested too deeply", start, hint=hint) from None
        finally:
            del cx.parameters.can_pack  # It holds the arguments, and a tracer is a cycle.


@contextlib.contextmanager
def _deep_stack() -> Iterator[None]:
    """Each call that is traced takes some thirty of Python's frames."""
    sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES)
    try:
        yield
    finally:
        sys.setrecursionlimit(sys.getrecursionlimit() - _FRAMES)


class _Evaluator(Tracer):
    def call(self, function: Object, /, *args: Object, **kwargs: Object) -> Object:
        options = {name: adopt(self, thing) for name, thing in kwargs.items()}
        return calls.call(self, function, [adopt(self, thing) for thing in args], options)

    def force(self, thing: Any) -> Any:
        made, taints = super().force(thing), self.parameters.taints
        return made if made is thing else taints.mark(made, taints.of(thing))

    def evaluate(self, node: ast.expr) -> Object:
        return expressions.evaluate(self, node)

    def bind(self, target: ast.expr, thing: Object) -> None:
        statements.bind(self, target, thing)

    def run(self, block: Sequence[ast.stmt]) -> None:
        statements.run(self, block)


def _start_of(function: Any) -> Location:
    function = inspect.unwrap(function)
    while not hasattr(function, "__code__") and hasattr(function, "func"):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return Location("<built-in>", 0, getattr(function, "__name__", "function"))
    return Location(code.co_filename, code.co_firstlineno, code.co_name)


def _attempt(
    cx: Tracer,
    function: Callable[..., Any],
    parameters: Mapping[str, Structure],
    shapes: Sequence[tuple[int, ...]],
) -> Trace:
    examples, as_list = iter(shapes), functools.partial(passed.received, cx)
    given = {
        name: cx.parameters.argument(name, part, examples, as_list)
        for name, part in parameters.items()
    }
    bound = inspect.BoundArguments(read_signature(function), given)
    result = Result(cx, given)
    updates: FieldUpdates | None = None
    lists = dict(cx.lists.passed)

    def body() -> None:
        nonlocal updates
        callee = cx.captures.held(function, "self")
        result.structure = result.take(calls.call(cx, callee, bound.args, bound.kwargs), ())
        lists.update(passed.uses(cx))
        updates, values = updates_of(cx, list(given), lists)
        result.yields += values

    with at(cx.location):
        cx.follow(cx.path, body)
    cx.assumptions.confirm()
    params = cx.parameters.values
    code = (*cx.parameters.prologue, *cx.path.ops)
    traced = Function(
        cx.location.function,
        Block(tuple(params.values()), code, tuple(result.yields)),
        notes=tuple(dict.fromkeys(cx.lists.notes)),
    )
    check_guesses(cx, traced)
    cx.assumptions.confirm()
    check_list_items(cx, traced)
    traced = defer_sign_checks(lower_complex(cx, mark_append_only(cx, traced)))
    if verifying():
        verify(traced, Level.TRACED)
    lengths = tuple(
        (leaf, axis, length)
        for leaf, param in enumerate(params.values())
        for axis, length in enumerate(param.array.shape if param.is_array else ())
        if length is not None
    )
    return Trace(
        traced,
        result.structure,
        tuple(cx.captures.leaves),
        cx.captures.fetcher(),
        lengths,
        cx.parallels,
        result.returned,
        cx.needs_order,
        cx.parameters.taints.caveats(list(params)),
        updates,
        tuple(lists.values()),
    )
