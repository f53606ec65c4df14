"""Modules, functions and the point at which new instructions land.

Pure instructions are numbered and lifted out of loops as they are written. That leaves LLVM's
optimiser, whose time would otherwise dominate a compile, little to do but promote variables.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

_T = TypeVar("_T")


@dataclass
class Module:
    """Top-level entities by symbol, each as its finished text."""

    entities: dict[str, str] = field(default_factory=dict)
    # Called as each function is begun. Those that are defined by then will not change.
    on_progress: Callable[[Module], None] = lambda _: None

    def functions(self) -> dict[str, str]:
        """Those that it defines."""
        return {name: text for name, text in self.entities.items() if text[-1] == "}"}

    def only(self, names: Container[str]) -> Module:
        """The module with only these functions defined, to be linked with the rest."""
        declared = {
            name: "declare" + text[len("define") : text.index(" {\n")]
            for name, text in self.functions().items()
            if name not in names
        }
        return Module(self.entities | declared)

    def text(self) -> str:
        weights = '!0 = !{!"branch_weights", i32 1, i32 100000}'
        return "\n".join([*self.entities.values(), weights, ""])


@dataclass
class BasicBlock:
    label: str
    lines: list[str] = field(default_factory=list)
    terminator: str | None = None


@dataclass
class Region:
    """A structured region. While an inner one is open, `block` is the block that leads to it."""

    block: BasicBlock
    repeats: bool = False
    rare: bool = False  # Nothing is lifted out of it, where it would burden the common path.
    known: dict[Hashable, Any] = field(default_factory=dict)


class Code:
    """The body of one function.

    A vector of bools has lanes of `mask_bits` bits, all ones or all zeros. Processors without mask
    registers need that, since LLVM packs and unpacks an `i1` vector in every block that uses it.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.mask_bits = 1
        self.count = 0
        self.blocks = [BasicBlock("entry")]
        self.scopes = [Region(self.blocks[0])]
        self.allocas: list[str] = []

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def name(self) -> str:
        self.count += 1
        return f"%v{self.count}"

    def write(self, line: str) -> None:
        self.scopes[-1].block.lines.append(line)

    def end_block(self, terminator: str) -> None:
        """End the current block, unless a return or a jump already has."""
        block = self.scopes[-1].block
        block.terminator = block.terminator or terminator

    def new_block(self) -> BasicBlock:
        self.count += 1
        return BasicBlock(f"b{self.count}")

    def resume(self, block: BasicBlock) -> None:
        self.blocks.append(block)
        self.scopes[-1].block = block

    @contextmanager
    def scope(self, block: BasicBlock, repeats: bool = False, rare: bool = False) -> Iterator[None]:
        self.blocks.append(block)
        self.scopes.append(Region(block, repeats, rare))
        yield
        self.scopes.pop()

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write at the end of the first block, which comes before all that is written later."""
        scopes, self.scopes = self.scopes, [Region(self.blocks[0])]
        yield
        self.scopes = scopes

    def find(self, key: Hashable) -> Any:
        for scope in self.scopes:
            if key in scope.known:
                return scope.known[key]
        return None

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` gave for this key at a place that dominates this one, or else gives now."""
        found: _T | None = self.find(key)
        if found is None:
            found = self.scopes[-1].known[key] = make()
        return found

    def home(self, floor: int) -> int:
        """The depth for a pure instruction whose operands are defined at depths up to `floor`."""
        home = len(self.scopes) - 1
        for depth in range(home, floor, -1):
            if self.scopes[depth].rare:
                break
            if self.scopes[depth].repeats:
                home = depth - 1
        return home

    def text(self) -> str:
        lines = []
        for block in self.blocks:
            allocas = self.allocas if block is self.blocks[0] else []
            body = [*allocas, *block.lines, block.terminator or "unreachable"]
            lines.append(f"{block.label}:\n  " + "\n  ".join(body))
        return "\n".join(lines)


class _InsertionPoint(threading.local):
    code: Code | None = None


_cursor = _InsertionPoint()


def current() -> Code:
    assert _cursor.code is not None, "instructions can be written only inside a function"
    return _cursor.code


@contextmanager
def writing(code: Code) -> Iterator[None]:
    outer, _cursor.code = _cursor.code, code
    try:
        yield
    finally:
        _cursor.code = outer
