"""Rewrites a `match` on values as the ladder of `if` that it stands for."""

from __future__ import annotations

import ast
import copy
from typing import TypeVar

_Tree = TypeVar("_Tree", bound=ast.AST)
_SUBJECT = "<subject>"


def without_matches(tree: _Tree) -> _Tree:
    """A `match` that takes its subject apart is left as it is."""
    if not any(isinstance(node, ast.Match) for node in ast.walk(tree)):
        return tree
    rewritten: _Tree = ast.fix_missing_locations(_Ladders().visit(copy.deepcopy(tree)))
    return rewritten


class _Ladders(ast.NodeTransformer):
    def visit_Match(self, node: ast.Match) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        ladder: list[ast.stmt] = []
        for case in reversed(node.cases):
            test = _test(case.pattern)
            if test is None:
                return node
            test = test if case.guard is None else ast.BoolOp(ast.And(), [test, case.guard])
            ladder = [ast.copy_location(ast.If(test, case.body, ladder), case.pattern)]
        subject = ast.Assign([ast.Name(_SUBJECT, ast.Store())], node.subject)
        return [ast.copy_location(subject, node), *ladder]


def _test(pattern: ast.pattern) -> ast.expr | None:
    subject = ast.Name(_SUBJECT, ast.Load())
    match pattern:
        case ast.MatchValue():
            return ast.Compare(subject, [ast.Eq()], [pattern.value])
        case ast.MatchSingleton():
            return ast.Compare(subject, [ast.Is()], [ast.Constant(pattern.value)])
        case ast.MatchOr():
            tests = [test for test in map(_test, pattern.patterns) if test is not None]
            return ast.BoolOp(ast.Or(), tests) if len(tests) == len(pattern.patterns) else None
        case ast.MatchAs(pattern=None, name=None):
            return ast.Constant(True)
        case ast.MatchAs(pattern=None, name=str(name)):
            # A tuple with an item in it is always true.
            return ast.Tuple([ast.NamedExpr(ast.Name(name, ast.Store()), subject)], ast.Load())
    return None
