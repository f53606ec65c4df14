"""Structured control flow. State that crosses it lives in variables, which LLVM turns into phis."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from unspool.backends.llvm.code import BasicBlock, current
from unspool.backends.llvm.values import Operand, Reg, effect, i64, literal, spell, splat
from unspool.ir.types import Scalar


class Variable:
    def __init__(self, scalar: Scalar, lanes: int = 1) -> None:
        self.scalar, self.lanes = scalar, lanes
        self.slot = current().name()
        current().allocas.append(f"{self.slot} = alloca {spell(scalar, lanes)}")

    def get(self) -> Reg:
        type = spell(self.scalar, self.lanes)
        return effect(self.scalar, self.lanes, f"load {type}, ptr {self.slot}")

    def set(self, value: Operand) -> None:
        value = value if isinstance(value, Reg) else literal(self.scalar, value)
        assert value.scalar.bits == self.scalar.bits, "a variable changes its type"
        current().write(f"store {splat(value, self.lanes)}, ptr {self.slot}")


def variable(initial: Reg) -> Variable:
    made = Variable(initial.scalar, initial.lanes)
    made.set(initial)
    return made


def return_(value: Reg | None = None) -> None:
    current().end_block("ret void" if value is None else f"ret {value}")


def _branch(condition: Reg, yes: BasicBlock, no: BasicBlock, rare: bool = False) -> None:
    weights = ", !prof !0" if rare else ""
    current().end_block(f"br {condition}, label %{yes.label}, label %{no.label}{weights}")


def _jump(target: BasicBlock) -> None:
    current().end_block(f"br label %{target.label}")


@contextmanager
def when(condition: Reg, rare: bool = False) -> Iterator[None]:
    code = current()
    inside, after = code.new_block(), code.new_block()
    _branch(condition, inside, after, rare)
    with code.scope(inside, rare=rare):
        yield
        _jump(after)
    code.resume(after)


Arm = Callable[[], Sequence[Reg] | None]


def if_(condition: Reg, then: Arm, otherwise: Arm, rare: bool = False) -> list[Reg]:
    """What the chosen arm gives. `rare` says that `then` is seldom chosen."""
    if condition.number is not None:
        return list((then if condition.number else otherwise)() or ())
    code = current()
    first, second, after = code.new_block(), code.new_block(), code.new_block()
    _branch(condition, first, second, rare)
    results: list[Variable] = []
    for block, arm in ((first, then), (second, otherwise)):
        with code.scope(block, rare=rare and block is first):
            values = arm() or ()
            results = results or [Variable(value.scalar, value.lanes) for value in values]
            for result, value in zip(results, values, strict=True):
                result.set(value)
            _jump(after)
    code.resume(after)
    return [result.get() for result in results]


def usually(condition: Reg, common: Callable[[], Reg], exception: Callable[[], Reg]) -> Reg:
    return if_(~condition, lambda: [exception()], lambda: [common()], rare=True)[0]


@contextmanager
def loop() -> Iterator[Callable[[Reg], None]]:
    """Repeat the `with` until the function that it gives is called with a true condition."""
    code = current()
    head, after = code.new_block(), code.new_block()

    def leave_if(condition: Reg) -> None:
        onward = code.new_block()
        _branch(condition, after, onward)
        code.resume(onward)

    _jump(head)
    with code.scope(head, repeats=True):
        yield leave_if
        _jump(head)
    code.resume(after)


@contextmanager
def count(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Reg]:
    """Run the `with` for each of `range(start, stop, step)`. The step is positive."""
    counter = variable(i64(start))
    with when(i64(start) < stop), loop() as leave_if:
        k = counter.get()
        yield k
        counter.set(k + step)
        leave_if(k + step >= stop)
