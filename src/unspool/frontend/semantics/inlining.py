"""Calling a function that is written in Python, by tracing its body in place."""

from __future__ import annotations

import ast
import inspect
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FunctionType

from unspool.frontend.flow import merging, paths
from unspool.frontend.symbolic.values import UNBOUND, ArrayValue, Bound, Invalid, Number, Object
from unspool.frontend.syntax import scopes, source
from unspool.frontend.syntax.source import Definition
from unspool.frontend.variables import objects
from unspool.frontend.variables.state import RESULT, Closure, Exit, Frame, Path, Tracer, is_internal

Callee = FunctionType | Closure

_MOST_RECURSIVE = 24
_NUMERICAL_PACKAGES = {"numpy", "scipy", "torch", "jax", "pandas"}
_STANDARD_LIBRARY = os.path.dirname(inspect.__file__) + os.sep


def is_foreign(function: FunctionType) -> bool:
    """Whether it belongs to a library whose inner workings would only give confusing errors."""
    file = function.__code__.co_filename
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return standard or file.startswith("<frozen") or package in _NUMERICAL_PACKAGES


def definition_of(cx: Tracer, callee: Callee) -> tuple[str, Definition, Callable[[str], Object]]:
    """Its name, its source, and the default of a parameter, which raises KeyError for none."""
    if isinstance(callee, Closure):
        node, default = callee.node, callee.defaults.__getitem__
        return getattr(node, "name", "<lambda>"), node, default
    node = source.definition(callee, cx.location if cx.active else None)
    cx.captures.watch(callee)
    return callee.__code__.co_name, node, _defaults(cx, callee)


def arguments_of(
    cx: Tracer, callee: Callee, args: Sequence[Object], kwargs: Mapping[str, Object]
) -> tuple[str, list[Object], list[str]]:
    """Its name, every argument in order, and the names of the last ones, which need keywords."""
    name, node, default = definition_of(cx, callee)
    given, declared = _bind(cx, name, node.args, args, kwargs, default), node.args
    rest = given[declared.vararg.arg] if declared.vararg else ()
    named = {arg.arg: given[arg.arg] for arg in declared.kwonlyargs}
    named |= given[declared.kwarg.arg] if declared.kwarg else {}
    positional = [given[arg.arg] for arg in (*declared.posonlyargs, *declared.args)]
    return name, [*positional, *rest, *named.values()], list(named)


def inline(
    cx: Tracer, callee: Callee, args: Sequence[Object], kwargs: Mapping[str, Object]
) -> Object:
    name, node, default = definition_of(cx, callee)
    parent = callee.frame if isinstance(callee, Closure) else None
    function = callee.frame.function if isinstance(callee, Closure) else callee
    scope, caller = scopes.scope_of(node), cx.location if cx.active else None
    if scope.is_generator:
        raise cx.error(f"`{name}` is a generator", "fill an array in a loop, and return that")
    given = _bind(cx, name, node.args, args, kwargs, default)
    variables = {key: objects.storable(cx, thing) for key, thing in given.items()}
    known = (callee, len(cx.rules), *map(_known_part, variables.values()))
    _refuse_recursion(cx, name, node, known, variables.values())
    cx.calls += not is_internal(function)
    cx.active.append((node, known))
    try:
        return enter(cx, Frame(name, scope, function, parent, caller, cx.site), variables)
    finally:
        cx.active.pop()


def enter(cx: Tracer, frame: Frame, variables: Mapping[str, Object]) -> Object:
    outer = getattr(cx, "frame", frame)
    cx.frame = frame
    try:
        with cx.region() as root:
            frame.root = root
            for name in sorted(frame.scope.locals):
                root.variables[frame, name] = variables.get(name, UNBOUND)
            cx.follow(root, lambda: cx.run(frame.scope.body))
            _return_none_at_the_end(cx, root)
            merging.gather(cx, root)
    finally:
        cx.frame = outer
    return cx.path.variables.pop((frame, RESULT))


def _return_none_at_the_end(cx: Tracer, root: Path) -> None:
    ends, key, name = paths.leaves(root), (cx.frame, RESULT), cx.frame.name
    valued = any(path.exit is Exit.RETURN and path.variables[key] is not None for path in ends)
    reason = f"`{name}` can end without a value"
    hint = (
        f"end every path through `{name}` with a `return`, or with `return None` if that is meant"
    )
    for path in ends:
        if path.exit is Exit.NONE:
            cx.path = path
            cx.leave(Exit.RETURN, frozenset())
            path.variables[key] = Invalid(lambda: cx.error(reason, hint)) if valued else None


def _defaults(cx: Tracer, function: FunctionType) -> Callable[[str], Object]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]

    def default(name: str) -> Object:
        if name in (function.__kwdefaults__ or ()):
            return cx.captures.default(function, name, name)
        from_end = positional.index(name) - len(positional) if name in positional else None
        if from_end is None or -from_end > len(function.__defaults__ or ()):
            raise KeyError(name)
        return cx.captures.default(function, from_end, name)

    return default


def _bind(
    cx: Tracer,
    name: str,
    declared: ast.arguments,
    args: Sequence[Object],
    kwargs: Mapping[str, Object],
    default: Callable[[str], Object],
) -> dict[str, Object]:
    def mismatch(problem: str) -> Exception:
        return cx.error(
            f"`{name}` {problem}", f"it is defined as `{name}({ast.unparse(declared)})`"
        )

    positional = [arg.arg for arg in (*declared.posonlyargs, *declared.args)]
    by_name = [arg.arg for arg in (*declared.args, *declared.kwonlyargs)]
    given = dict(zip(positional, args, strict=False))
    if declared.vararg:
        given[declared.vararg.arg] = tuple(args[len(positional) :])
    elif len(args) > len(positional):
        raise mismatch(f"takes {len(positional)} positional arguments, but is given {len(args)}")
    others = {}
    for key, thing in kwargs.items():
        if key in by_name and key not in given:
            given[key] = thing
        elif declared.kwarg and key not in by_name:
            others[key] = objects.storable(cx, thing)
        else:
            raise mismatch(f"is given a repeated or unknown argument `{key}`")
    if declared.kwarg:
        given[declared.kwarg.arg] = others
    for key in (*positional, *by_name):
        if key not in given:
            try:
                given[key] = default(key)
            except KeyError:
                raise mismatch(f"is not given its argument `{key}`") from None
    return given


def _known_part(thing: Object) -> Hashable:
    """What is known of an argument while compiling."""
    if isinstance(thing, Number):
        return ("number", thing.known)
    if isinstance(thing, ArrayValue):
        return ("array", thing.rank)
    if isinstance(thing, tuple | list):
        return tuple(map(_known_part, thing))
    return (id(thing.function), _known_part(thing.args)) if isinstance(thing, Bound) else id(thing)


def _refuse_recursion(
    cx: Tracer, name: str, node: Definition, known: object, given: Iterable[Object]
) -> None:
    """A function may call itself while something that is known makes progress."""
    earlier = [facts for active, facts in cx.active if active is node]
    if known in earlier or len(earlier) >= _MOST_RECURSIVE:
        for thing in given:
            if isinstance(thing, Number) and thing.type.is_integer:
                cx.unroll_for(thing.value, _MOST_RECURSIVE)
        raise cx.error(
            f"`{name}` calls itself, and compiled code has no recursion of unknown depth",
            "write it as a `for` or `while` loop, with an array for a stack if it needs one",
        )
