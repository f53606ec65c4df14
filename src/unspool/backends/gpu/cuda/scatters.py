"""A write-combining cache in shared memory, in which a block gathers its scatters to one buffer.

    a[k] += v   ->   line = the one for k >> 3, which the first thread to need it claims
                     if line is another's: a[k] += v
                     else: line[k & 7] += v
                     ...
                     after each round: a[the elements of each claimed line] += line

So the window on the buffer lies wherever the block's addresses do, and has any shape. An element
takes one atomic from the block, and not one from each term. A buffer that fits whole stays in the
cache until the kernel ends.

Only the order of a sum changes. A sample for `cascade` empties the cached element too, so a float32
one takes no more terms than an element of the buffer would.
"""

from __future__ import annotations

from unspool.backends.gpu.cuda import warps
from unspool.backends.gpu.kernel import GROUP_SIZE, CachedBuffer
from unspool.backends.llvm import flow
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import bitcast, convert, intrinsic, load, minimum, store
from unspool.backends.llvm.values import FALSE, Reg, effect, literal, offset, select, spell
from unspool.ir.types import F32, I32, I64, U8, U32, U64, Scalar

_BYTES = 8192  # Of elements. More would leave room for fewer blocks.
_LINE_BITS = 3
_LINE = 1 << _LINE_BITS  # In elements.
_FREE = -1  # The tag of a line that nobody has claimed. Any other is its number in the buffer.
_GOLDEN, _MIXER = 0x9E3779B9, 0x85EBCA6B
_HOT = 128  # A float32 element of so many times its term has begun to lose digits.
_EXPONENT, _MANTISSA_BITS = 0x7F800000, 23
_LEAST_REUSE = 2  # Terms of a block for each element.
# What a thread has seen of the addresses in this round. With the odd ones, it has used the cache.
_UNDECIDED, _CLOSE, _FAR, _OVERFLOWING = range(4)


class ScatterCache:
    """The whole block makes it, and calls `drain`. `index` is the type of the buffer's indices."""

    def __init__(self, name: str, hint: CachedBuffer, operands: list[Reg], index: Scalar) -> None:
        self.buffer, size, rounds = operands
        self.terms, self.element, self.tag = hint.terms, hint.operands[0].array.element, index
        # Only -0.0 leaves every float as it is: terms that cancel must still turn a -0.0 into 0.0.
        self.nothing = literal(self.element, -0.0 if self.element.is_float else 0)
        room = _BYTES // self.element.bytes
        self.lines = room // _LINE
        # A tag follows its line's elements, which also spreads the lines over the banks.
        self.tag_place = _LINE * self.element.bytes
        self.line_bytes = self.tag_place + max(self.tag.bytes, self.element.bytes)
        self.memory = warps.shared_memory(name, self.lines * self.line_bytes)
        self.claimed = warps.shared_memory(
            f"{name}_claimed", self.lines * self.tag.bytes
        )  # A ring.
        self.claims = warps.shared_memory(f"{name}_claims", U32.bytes)  # Since the kernel began.
        self.drained = flow.variable(literal(U32, 0))
        self.verdict = flow.Variable(I32)

        terms = (minimum(rounds, room) + 1) * (hint.terms * GROUP_SIZE)
        self.is_whole = (size <= room) & (terms >= size * _LEAST_REUSE)
        # Fibonacci hashing keeps rows of any length apart. A whole buffer needs no hash.
        self.multiplier = select(self.is_whole, literal(U32, 2**32 // self.lines), _GOLDEN)
        for first in range(0, self.lines, GROUP_SIZE):
            line = self._line_at(warps.thread_in_block() + first)
            for k in range(_LINE):
                store(offset(line, self.element, k), self.nothing)
            store(line + self.tag_place, literal(self.tag, _FREE))
        with flow.when(warps.is_first_of_block()):
            store(self.claims, literal(U32, 0))
        warps.barrier()

    def begin_round(self) -> None:
        self.verdict.set(select(self.is_whole, literal(I32, _CLOSE), _UNDECIDED))

    def is_due(self) -> Reg:
        """Whether this thread needs a drain after its round."""
        return (self.verdict.get() & 1).ne(0) & ~self.is_whole

    def add(self, index: Reg, address: Reg, value: Reg) -> None:
        def to_buffer() -> None:
            warps.add_atomically(address, value)

        def gather() -> None:
            def to_line() -> None:
                warps.add_atomically(self._element(line, index), value)

            def refused() -> None:
                to_buffer()
                with flow.when(self._is_nearly_full()):
                    self.verdict.set(_OVERFLOWING)

            def missed() -> None:
                flow.if_(self._claim(line, number, tag), to_line, refused)

            line = self._line_for(number := index >> _LINE_BITS)
            tag = _fresh(self.tag, line + self.tag_place)
            flow.if_(tag.ne(number), missed, to_line, rare=True)

        flow.if_(current().once(self, lambda: self._is_close(index)), gather, to_buffer)

    def take(self, index: Reg) -> Reg:
        """What the cache holds for a float32 element, where it leaves nothing."""
        line = self._line_for(number := index >> _LINE_BITS)
        return flow.if_(
            _fresh(self.tag, line + self.tag_place).eq(number),
            lambda: [warps.take_atomically(self._element(line, index), left=-0.0)],
            lambda: [self.nothing],
        )[0]

    def drain(self) -> None:
        """Add the claimed lines to the buffer, and free them. It stands between two barriers."""
        first, end = self.drained.get(), load(U32, self.claims)
        lane = warps.thread_in_block() & _LINE - 1
        entry = flow.variable(warps.thread_in_block() >> _LINE_BITS)
        with flow.when(entry.get() < end - first), flow.loop() as leave_if:
            number = load(self.tag, self._in_ring(first + entry.get()))
            line = self._line_for(number)
            total = load(self.element, cached := self._element(line, lane))
            with flow.when(
                self._is_something(total)
            ):  # So nothing beyond the buffer's end is touched.
                index = number << _LINE_BITS | convert(lane, self.tag)
                _deliver(offset(self.buffer, self.element, convert(index, I64)), total)
                store(cached, self.nothing)
            store(line + self.tag_place, literal(self.tag, _FREE))
            entry.set(entry.get() + GROUP_SIZE // _LINE)
            leave_if(entry.get() >= end - first)
        self.drained.set(end)

    def _is_something(self, total: Reg) -> Reg:
        word = U64 if self.element.bits == 64 else U32
        return bitcast(total, word).ne(bitcast(self.nothing, word))

    def _is_close(self, index: Reg) -> Reg:
        """A warp's first addresses in a round are a sample of its block's.

        If n of its lanes share a line, the block reaches about 1000 / n lines, and an element gets
        `terms * n / 64` terms. With one term each, lanes must share the very element.
        """

        def hopeful() -> list[Reg]:
            with flow.when(self.verdict.get().eq(_UNDECIDED), rare=True):
                key = index >> _LINE_BITS if self.terms > 1 else index
                enough = max(min(64 * _LEAST_REUSE // self.terms, 16), 2)
                is_close = warps.lanes_with_company(key) >= enough
                self.verdict.set(select(is_close, literal(I32, _CLOSE), _FAR))
            return [self.verdict.get().eq(_CLOSE)]

        return flow.if_(self.verdict.get() < _FAR, hopeful, lambda: [FALSE])[0]

    def _is_nearly_full(self) -> Reg:
        return _fresh(U32, self.claims) - self.drained.get() > self.lines * 3 // 4

    def _claim(self, line: Reg, number: Reg, tag: Reg) -> Reg:
        """Whether the line is now that of `number`."""

        def attempt() -> list[Reg]:
            found = warps.compare_and_swap(line + self.tag_place, literal(self.tag, _FREE), number)
            with flow.when(found.eq(_FREE)):
                store(self._in_ring(warps.add_atomically(self.claims, literal(U32, 1))), number)
            return [found.eq(_FREE) | found.eq(number)]

        return flow.if_(tag.eq(_FREE), attempt, lambda: [tag.eq(number)])[0]

    def _line_for(self, number: Reg) -> Reg:
        return self._line_at(convert(number, U32) * self.multiplier >> 33 - self.lines.bit_length())

    def _line_at(self, slot: Reg) -> Reg:
        return offset(self.memory, U8, convert(slot, I64) * self.line_bytes)

    def _element(self, line: Reg, index: Reg) -> Reg:
        return offset(line, self.element, convert(convert(index, U32) & _LINE - 1, I64))

    def _in_ring(self, count: Reg) -> Reg:
        return offset(self.claimed, self.tag, convert(count & self.lines - 1, I64))


def _deliver(address: Reg, total: Reg) -> None:
    """A hot float32 element is rounded stochastically, so that its errors cancel.

    Thousands of blocks may drain at once, with no sample between them to move its value on.
    """
    before = warps.add_atomically(address, total)
    if total.scalar is not F32:
        return
    with flow.when(intrinsic("fabs", before) > intrinsic("fabs", total) * _HOT, rare=True):
        bits = bitcast(after := before + total, U32)
        lost, ulp = total - (after - before), bitcast(bits & _EXPONENT, F32) * 2.0**-_MANTISSA_BITS
        number = (bits + convert(warps.thread_index(), U32)) * _GOLDEN
        chance = convert((number ^ number >> 15) * _MIXER, F32) * 2.0**-32
        with flow.when(intrinsic("fabs", lost) > ulp * chance):
            warps.add_atomically(address, select(lost > 0, ulp, -ulp))


def _fresh(scalar: Scalar, address: Reg) -> Reg:
    """Load what other threads may be changing."""
    return effect(scalar, 1, f"load volatile {spell(scalar)}, {address}")
