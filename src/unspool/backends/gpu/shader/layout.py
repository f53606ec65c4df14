"""What makes printed code readable: comments, and expressions nested where that is safe."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from unspool.backends.gpu.shader.machine import Instruction
from unspool.errors import Location
from unspool.ir import nodes
from unspool.ir.core import Apply, Block, Op, Value

INDENT = "    "
_LONGEST_COMMENT = 96
# A placeholder that is a whole argument, index or right-hand side needs no parentheses.
_PLACEHOLDER = re.compile(r"(?P<open>[(\[]|, | = )?\{(?P<place>\d+)\}(?=(?P<close>[)\],]|$)?)")
_INNERMOST = re.compile(r"\([^()]*\)")


def comment(text: str) -> str:
    """Nothing that ends a line, joins two, or opens a comment or a trigraph gets through."""
    plain = re.sub(r"[^ -~]|\\|\?(?=\?)|(?<=/)\*|\*(?=/)", "_", text)
    return f"// {plain[:_LONGEST_COMMENT]}".rstrip()


def short_place(location: Location) -> str:
    return f"{os.path.basename(location.file)}:{location.line}"


def fill(template: str, operands: Sequence[str], **fields: object) -> str:
    """`template.format`, with parentheses round each operand that might otherwise come apart."""

    def protect(found: re.Match[str]) -> str:
        alone = found["open"] and found["close"] is not None
        if alone or _is_whole(operands[int(found["place"])]):
            return found[0]
        return f"{found['open'] or ''}({{{found['place']}}})"

    return _PLACEHOLDER.sub(protect, template).format(*operands, **fields)


def _is_whole(text: str) -> bool:
    removed = 1
    while removed:
        text, removed = _INNERMOST.subn("", text)
    return " " not in text and not text.startswith(("-", "~"))


def nestable(block: Block) -> set[Value]:
    """The results of pure operations whose one use is in the same block, on the same line."""
    counts = Counter(value for inner in _blocks(block) for value, _ in _uses(inner))
    found = set()
    for inner in _blocks(block):
        makers = {op.result: op for op in inner.ops if _is_pure(op) and not op.result.name}
        for value, user in _uses(inner):
            if value in makers and counts[value] == 1:
                repeated = isinstance(user, nodes.Loop) and value is user.limit
                if not repeated and (user is None or user.location == makers[value].location):
                    found.add(value)
    return found


def _is_pure(op: Op) -> bool:
    if isinstance(op, Instruction):
        shared = op.name.startswith("subgroup") or any(value.is_array for value in op.operands)
        return bool(op.results) and not shared
    return isinstance(op, Apply)


def _blocks(block: Block) -> Iterator[Block]:
    yield block
    for op in block.ops:
        for inner in op.blocks:
            yield from _blocks(inner)


def _uses(block: Block) -> Iterator[tuple[Value, Op | None]]:
    for op in block.ops:
        yield from ((operand, op) for operand in op.operands)
    yield from ((value, None) for value in block.yields)
