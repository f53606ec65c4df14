"""A sampling profiler: time and history by source line.

A copy of the code keeps the number of its current line in one word, which a thread reads now and
then. That gives each line's share of the time that the ordinary code takes.
"""

from __future__ import annotations

import ctypes
import html
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from unspool.backends.cpu import Cpu
from unspool.backends.cpu.codegen.marker import LineMarker
from unspool.backends.cpu.compiler import compile_function
from unspool.backends.protocol import Executable
from unspool.debug.meter import history_by_line
from unspool.debug.rehearsal import Rehearsal, in_binary_units
from unspool.dispatch.code import compiling, referents_of
from unspool.dispatch.dispatcher import Dispatcher
from unspool.dispatch.stages import Variant
from unspool.errors import Location
from unspool.ir.core import Function

_SECONDS = 0.5  # For which each of the two programs is repeated.
_SECONDS_BETWEEN_SAMPLES = 1e-4
_LEAST_SHARE = 0.005  # Of the time or of the history, for a line to be shown.


class ProfiledLine(NamedTuple):
    location: Location
    forward_ms: float
    reverse_ms: float
    history_bytes: int


@dataclass(frozen=True, repr=False)
class Profile:
    """`lines` has the slowest first. It prints as a table, in a notebook too."""

    name: str
    total_ms: float
    lines: tuple[ProfiledLine, ...]

    def _rows(self) -> list[tuple[str, str, str, str, str]]:
        history = sum(line.history_bytes for line in self.lines)
        return [("forward ms", "reverse ms", "history", "line", "")] + [
            (f"{forward:.3g}", f"{reverse:.3g}", in_binary_units(size), _short(place), place.source)
            for place, forward, reverse, size in self.lines
            if forward + reverse >= _LEAST_SHARE * self.total_ms or size > _LEAST_SHARE * history
        ]

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(row[3]) for row in rows)
        table = (f"{a:>10}  {b:>10}  {c:>10}  {d:<{width}}  {e}".rstrip() for a, b, c, d, e in rows)
        return "\n".join([f"{self.name}: {self.total_ms:.3g} ms", *table])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _short(place: Location) -> str:
    return f"{Path(place.file).name}:{place.line}"


def profile(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    call = Rehearsal(dispatcher, args, kwargs)
    if not isinstance(backend := call.device.backend, Cpu):
        raise ValueError(
            "only code on the CPU can be profiled\n"
            'hint: pass NumPy arrays to a function that is compiled with `device="cpu"`'
        )

    def timed(variant: Variant) -> float:
        return min(_repeated(call, call.device.code(call.quiet, variant).run))

    variant, seconds = call.settled(timed)
    function = call.finished(variant)
    samples = _samples(call, backend, function)
    with compiling():
        tallied, places = history_by_line(call.quiet.build(variant))
    history = Counter(dict(zip(places, call.run(tallied)[-1].tolist(), strict=True)))
    each = 1e3 * seconds / max(samples.total(), 1)
    lines = (
        ProfiledLine(at, each * samples[at, False], each * samples[at, True], history[at])
        for at in {*(at for at, _ in samples), *+history}
    )
    order = sorted(lines, key=lambda line: (-line.forward_ms - line.reverse_ms, line.location.line))
    return Profile(dispatcher.name, 1e3 * seconds, tuple(order))


def _repeated(call: Rehearsal, code: Executable) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + _SECONDS
    while not times or time.perf_counter() < end:
        arguments, began = call.arguments(), time.perf_counter()
        code(arguments, call.program.memory)
        times.append(time.perf_counter() - began)
    return times


def _samples(call: Rehearsal, backend: Cpu, function: Function) -> Counter[tuple[Location, bool]]:
    word, seen, done = ctypes.c_int64(), Counter[int](), threading.Event()
    marker = LineMarker(ctypes.addressof(word))
    with compiling():
        artifact = compile_function(function, backend.target, marker)
        code = backend.load(artifact, referents_of(call.quiet))

    def sample() -> None:
        while not done.wait(_SECONDS_BETWEEN_SAMPLES):
            seen[word.value] += 1

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        _repeated(call, code)
    finally:
        done.set()
        sampler.join()
    return +Counter({place: seen[number] for place, number in marker.numbers.items()})
