"""Faults to plant in the compiler, in this process only, to show that the tests can fail.

python tests/trust/planted.py       # how many random programs it takes to catch each
"""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

TESTS = Path(__file__).resolve().parents[1]
sys.path += [str(TESTS), str(TESTS / "corpus")]

from fuzz import search  # noqa: E402
from fuzz.oracle import Trial  # noqa: E402

from unspool.ad import partials  # noqa: E402
from unspool.ad.reverse import checkpoints, control, sweep  # noqa: E402
from unspool.ad.reverse.program import ShadowedFunction  # noqa: E402
from unspool.ad.reverse.storage import Storage  # noqa: E402
from unspool.ad.reverse.sweep import Sweep  # noqa: E402
from unspool.backends.cpu.codegen.group import Group  # noqa: E402
from unspool.dispatch import code  # noqa: E402
from unspool.ir import build, nodes, ops  # noqa: E402
from unspool.ir.core import Apply, collect, emit  # noqa: E402
from unspool.ir.traverse import edited, walk  # noqa: E402


@dataclass(frozen=True)
class Fault:
    patch: Callable
    witness: str  # A corpus case that fails with it.
    trial: Trial


FAULTS = {}


def fault(witness, device="interpreter", memory=None):
    def register(patch):
        FAULTS[patch.__name__] = Fault(patch, witness, Trial("reverse", device, memory))

    return register


@contextlib.contextmanager
def planted(name):
    """No code is shared with runs that lack the fault, in either direction."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, UNSPOOL_CACHE_DIR=folder, UNSPOOL_VERIFY="1"),
        mock.patch.object(code, "_loaded", {}),
        FAULTS[name].patch(),
    ):
        yield


@contextlib.contextmanager
def taping_with(storage):
    """Loops that only sum have no tape to go wrong, so give them one, as other systems do."""
    with (
        mock.patch.object(sweep, "Storage", storage),
        mock.patch.object(control, "_only_sums", lambda *_: False),
    ):
        yield


@fault("runtime_start_in_every_thread")
def reversed_counter_is_out_of_scope():
    class Faulty(Storage):
        def rewrite(self, op):
            if isinstance(op, nodes.Mirror):
                self.restore(op.forward)
                return ()
            return super().rewrite(op)

    return taping_with(Faulty)


@fault("runtime_start_in_every_thread")
def reversed_counter_loses_its_start():
    class Faulty(Storage):
        counters = frozenset()

        def rewrite(self, op):
            if isinstance(op, nodes.Mirror):
                self.counters |= set(op.forward.params[:1])
            if isinstance(op, Apply) and op.primitive in (ops.add, ops.sub):
                return self.map(self.counters.intersection(op.operands)) or self.copy(op)
            return super().rewrite(op)

    return taping_with(Faulty)


@fault("redefined_operand_in_every_thread")
def last_trip_stands_in_for_every_trip():
    """The results of tanh, exp and rsqrt are kept in one cell each, and not on the tape."""

    class Faulty(Storage):
        def __init__(self, program, forward, *rest):
            super().__init__(program, forward, *rest)
            self.forward = forward
            applied = (op for op in walk(forward) if isinstance(op, Apply))
            results = [
                op.result for op in applied if op.primitive in (ops.tanh, ops.exp, ops.rsqrt)
            ]
            with collect() as self.allocations:
                self.cells = {v: build.alloc(v.scalar, ()) for v in self.nested(results)}

        def with_pushes(self, forward):
            def remember(op):
                if self.cells.keys().isdisjoint(op.results):
                    return None
                with collect([op]) as emitted:
                    build.store(self.cells[op.result], (), op.result)
                return emitted

            taping = super().with_pushes(forward)
            is_whole = forward is self.forward
            return (*self.allocations, *edited(taping, remember)) if is_whole else taping

        def rewrite(self, op):
            if isinstance(op, nodes.Primal) and op.of in self.cells:
                return [build.load(self.cells[op.of], ())]
            return super().rewrite(op)

    return taping_with(Faulty)


@fault("gradient_goes_to_a_by_value_argument")
def gradient_lives_with_its_primal():
    def load(sweep, op):
        place = map(sweep.primal, op.operands)
        emit(nodes.Accumulate(operands=(*place, sweep.adjoints.pop(op.result))))

    return mock.patch.dict(Sweep.rules, {nodes.Load: load})


@fault("rules_that_reuse_their_result", device="cpu")
def dropped_mask():
    blend = Group.blend

    def unmasked(group, new, old):
        return blend(Group(group.target, group.lanes) if new.scalar.is_float else group, new, old)

    return mock.patch.object(Group, "blend", unmasked)


@fault("time_steps_swap_two_buffers", memory=1)
def missed_restore_of_a_checkpoint():
    pop_state = checkpoints._Rerun.pop_state

    def without_arrays(rerun):
        with mock.patch.object(build, "copy_into"):
            return pop_state(rerun)

    return mock.patch.object(checkpoints._Rerun, "pop_state", without_arrays)


@fault("time_steps_swap_two_buffers")
def missed_snapshot_of_an_overwritten_array():
    return mock.patch.object(Sweep, "stale_arrays", lambda *_: [])


@fault("shifted_views_of_one_array")
def reload_of_an_overwritten_element():
    return mock.patch.object(Sweep, "_can_reload", lambda *_: True)


@fault("overwrite_cuts_off_earlier_value")
def overwritten_element_keeps_its_gradient():
    return mock.patch.object(ShadowedFunction, "initialises", lambda *_: True)


@fault("math_circular_and_hyperbolic")
def wrong_partial_in_both_modes():
    return mock.patch.dict(partials.PARTIALS, {ops.sin: lambda x, out: (1.001 * ops.cos(x),)})


def examine(name, path, trials):
    with planted(name):
        return search.examine(path, trials)


def main():
    print("| Fault | Random programs until caught | By |\n|---|---|---|")
    missed = False
    for name in sys.argv[1:] or FAULTS:
        with tempfile.TemporaryDirectory() as folder:
            worker = search.Worker(functools.partial(examine, name))
            found = search.Search(folder, worker, shrink_seconds=0)
            faults = (found.attempt(seed, FAULTS[name].trial) for seed in range(1000))
            kind = next((fault.kind for fault in faults if fault), None)
            worker.stop()
        print(f"| {name.replace('_', ' ')} | {found.counts['passed'] + 1} | {kind} |", flush=True)
        missed |= kind is None
    return missed


if __name__ == "__main__":
    sys.exit(main())
