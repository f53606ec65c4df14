"""Scopes and liveness analysis: a function's local names, and where each is still needed."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias
from weakref import WeakKeyDictionary

from unspool.frontend.syntax import ownership
from unspool.frontend.syntax.source import Definition

Names: TypeAlias = frozenset[str]
LoopNode: TypeAlias = ast.For | ast.While
_NONE: Names = frozenset()
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_EAGER = {"sum", "min", "max", "any", "all", "next", "list", "tuple", "dict", "sorted", "math"}


def parameters(arguments: ast.arguments) -> list[str]:
    every = [*arguments.posonlyargs, *arguments.args, arguments.vararg]
    return [arg.arg for arg in (*every, *arguments.kwonlyargs, arguments.kwarg) if arg]


def body_of(node: Definition) -> list[ast.stmt]:
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node.body)]
    return node.body


def _own(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of one scope: nothing inside a function, and no comprehension's target."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _FUNCTIONS):
            pending += ast.iter_child_nodes(node)


def _bindings(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.AST]]:
    for node in _own(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id, node
        elif isinstance(node, ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0], node


def assigned(nodes: Iterable[ast.AST]) -> Names:
    return frozenset(name for name, _ in _bindings(nodes))


def rebound(nodes: Sequence[ast.AST]) -> Names:
    """The names that are assigned other than by an operator such as `+=`."""
    updates = {node.target for node in _own(nodes) if isinstance(node, ast.AugAssign)}
    return frozenset(name for name, node in _bindings(nodes) if node not in updates)


def _read(*nodes: ast.AST) -> Names:
    names = (n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))
    return frozenset(name.id for name in names if not isinstance(name.ctx, ast.Store))


def yields(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own(nodes))


def indexed_by_literal_counter(loop: ast.For) -> Names:
    """Each `w` of a `w[k]` in the assignments that start a loop like `for k in range(3)`."""
    call = loop.iter
    if not isinstance(call, ast.Call) or not all(isinstance(a, ast.Constant) for a in call.args):
        return _NONE
    first = takewhile(lambda line: isinstance(line, ast.Assign | ast.AugAssign), loop.body)
    counters, found = assigned([loop.target]), set[tuple[str, str]]()
    for node in _own(first):
        match node:
            case ast.Subscript(ast.Name(name), ast.Name(index)) if index in counters:
                found.add((name, index))
    changed = assigned(loop.body) if found else _NONE
    return frozenset(pair[0] for pair in found if changed.isdisjoint(pair))


def _lazy_expressions(nodes: Sequence[ast.AST]) -> list[ast.AST]:
    """The generator expressions that may run after their statement, and read its variables then."""
    at_once: list[ast.AST] = []
    for node in nodes:
        match node:
            case ast.Call(func=function, args=[first, *_]) if _uses_up(function):
                at_once.append(first)
            case ast.Starred(value) | ast.Assign([ast.Tuple() | ast.List()], value):
                at_once.append(value)
    return [node for node in nodes if isinstance(node, ast.GeneratorExp) and node not in at_once]


def _uses_up(function: ast.expr) -> bool:
    name = function.value if isinstance(function, ast.Attribute) else function
    return isinstance(name, ast.Name) and name.id in _EAGER


def _overwritten(target: ast.AST) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return _NONE.union(*map(_overwritten, target.elts))
    return frozenset([target.id]) if isinstance(target, ast.Name) else _NONE


@dataclass(frozen=True)
class LoopFacts:
    assigned: Names
    between: Names  # Live between trips.
    entering: Names  # Live once it is certain that another trip starts.


@dataclass(frozen=True)
class _Exits:
    """What is live where `break` and `continue` lead."""

    broken: Names = _NONE
    continued: Names = _NONE


class Scope:
    def __init__(self, node: Definition) -> None:
        self.body = body_of(node)
        own = list(_own(self.body))
        self.globals = {name for n in own if isinstance(n, ast.Global) for name in n.names}
        outer = {name for n in own if isinstance(n, ast.Nonlocal) for name in n.names}
        self.locals = assigned(self.body).union(parameters(node.args)) - outer - self.globals
        inner = [function for function in own if isinstance(function, _FUNCTIONS)]
        lazy = _read(*_lazy_expressions(own))
        self.captured = self.locals & lazy.union(*(scope_of(f).free for f in inner))
        self.free: Names = (_read(*self.body) | outer) - self.locals
        self.is_generator = yields(self.body)
        self.after: dict[ast.stmt, Names] = {}  # Live when a statement is done.
        self.loops: dict[LoopNode, LoopFacts] = {}
        self._exposed: dict[LoopNode, Names] = {}
        self._block(self.body, _NONE, _Exits(), record=True)
        self._made_here = self.locals.difference(parameters(node.args))
        self._owned: dict[tuple[str, Names], bool] = {}

    def owns(self, name: str, changers: Names) -> bool:
        """Whether only this name can see a change to its list or dict."""
        key = name, changers
        if key not in self._owned:
            self._owned[key] = name in self._made_here and ownership.owns(self.body, *key)
        return self._owned[key]

    def _block(self, block: Sequence[ast.stmt], live: Names, exits: _Exits, record: bool) -> Names:
        for statement in reversed(block):
            after, live = live, self._before(statement, live, exits, record)
            if record:
                jumps = isinstance(statement, ast.Break | ast.Continue)
                self.after[statement] = live if jumps else after
        return live

    def _before(self, node: ast.stmt, live: Names, exits: _Exits, record: bool) -> Names:
        match node:
            case ast.Assign():
                return live.difference(*map(_overwritten, node.targets)) | _read(node)
            case ast.AnnAssign(value=ast.expr()):
                return live - _overwritten(node.target) | _read(node)
            case ast.AugAssign():
                return live | _overwritten(node.target) | _read(node)
            case ast.FunctionDef():
                return live - {node.name} | _read(node.args, *node.decorator_list)
            case ast.Return() | ast.Raise():
                return _read(node)
            case ast.Break():
                return exits.broken
            case ast.Continue():
                return exits.continued
            case ast.If():
                then = self._block(node.body, live, exits, record)
                return then | self._block(node.orelse, live, exits, record) | _read(node.test)
            case ast.With():
                return self._block(node.body, live, exits, record) | _read(*node.items)
            case ast.For() | ast.While():
                return self._loop(node, live, exits, record)
        return live | _read(node)

    def _trip(self, node: LoopNode, live: Names, broken: Names, record: bool) -> Names:
        live = self._block(node.body, live, _Exits(broken, live), record)
        if isinstance(node, ast.For):
            return live - _overwritten(node.target) | _read(node.target)
        return live

    def _loop(self, node: LoopNode, live: Names, exits: _Exits, record: bool) -> Names:
        header = _read(node.iter if isinstance(node, ast.For) else node.test)
        if node not in self._exposed:
            self._exposed[node] = self._trip(node, _NONE, _NONE, record=False)
        between = self._exposed[node] | live | self._block(node.orelse, live, exits, record)
        if isinstance(node, ast.While):
            between |= header
            if record and isinstance(node.test, ast.Constant) and node.test.value:
                between = self._trip(node, _NONE, live, record=False)
        if record:
            changed = assigned(
                [*node.body, node.target if isinstance(node, ast.For) else node.test]
            )
            self.loops[node] = LoopFacts(changed, between, self._trip(node, between, live, record))
        return between | header


_scopes: WeakKeyDictionary[Definition, Scope] = WeakKeyDictionary()


def scope_of(node: Definition) -> Scope:
    if node not in _scopes:
        _scopes[node] = Scope(node)
    return _scopes[node]
