"""Split a function into kernels and the host's steps, which are JSON.

Serial device work is gathered for as long as the host can go on without it, so that a stretch of
it becomes one kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from unspool.analysis.affine import Affines
from unspool.analysis.aliases import Aliases
from unspool.backends import sites
from unspool.backends.gpu import words
from unspool.backends.gpu.kernel import Cleanup, Features, Kernel
from unspool.backends.gpu.lower import clearing, entry_points
from unspool.backends.gpu.lower.parameters import ProgramContext
from unspool.backends.gpu.lower.placement import Placement
from unspool.backends.gpu.lower.running_sums import Deposit
from unspool.backends.gpu.lower.tape_sizes import tape_estimates
from unspool.backends.gpu.lower.thread import spilled
from unspool.ir import build, nodes
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, collect
from unspool.ir.printer import show
from unspool.ir.traverse import uses, walk

Step = dict[str, Any]

# Pure scalar work up to this cost is repeated by each thread that needs it, to save a launch.
_REPEATED_COST = 64
_REPORTS = (nodes.Check, nodes.Index, nodes.Print)


class HostPlanner:
    """Holds what the blocks of one function share."""

    def __init__(self, function: Function, features: Features) -> None:
        placement = Placement(function, features.host_floats)
        self.context = ProgramContext(
            features, Aliases(function), Affines(function), placement, self.variable
        )
        self.variables: dict[Value, str] = {}
        self.arrays: set[str] = set()
        self.constants: dict[str, dict[str, str]] = {}
        self.computes_floats = False  # Whether a step of the host does.
        self.clears: dict[Op, int] = {}  # How many arrays a kernel clears for later ones.
        self.kernels: dict[str, Kernel] = {}  # By their text: checkpointing repeats loops.

    def variable(self, value: Value) -> str:
        name = self.variables.setdefault(value, f"%{len(self.variables)}")
        if isinstance(value, Const):
            self.constants[name] = {
                "type": value.scalar.dtype.name,
                "value": str(value.value.item()),
            }
        elif value.is_array:
            self.arrays.add(name)
        return name

    def names(self, values: Iterable[Value]) -> list[str]:
        return list(map(self.variable, values))

    def block(self, block: Block, needed: Collection[int] = ()) -> Step:
        """The yields at the positions `needed` are brought to the host."""
        return _BlockPlanner(self, block).plan(needed)

    def launch_fields(self, launch: entry_points.KernelLaunch) -> Step:
        kernel = launch.kernel
        numbered = replace(kernel, name=f"{kernel.name}_{len(self.kernels)}")
        name = self.kernels.setdefault(_text(kernel), numbered).name
        buffers, scalars = list(map(list, launch.buffers)), list(map(list, launch.scalars))
        return {"kernel": name, "buffers": buffers, "scalars": scalars}


def _text(kernel: Kernel) -> str:
    params = (*(buffer.value for buffer in kernel.buffers), *kernel.scalars, *kernel.privates)
    whole = Op(blocks=(kernel.body, kernel.finish, kernel.on_abort))
    aliased = [buffer.aliased for buffer in kernel.buffers]
    title = f"{kernel.location} {kernel.combiners} {aliased}"
    return show(Function(title, Block(params, (whole,), ())))


def _mentions(part: Any) -> Iterator[str]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, dict | list):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _mentions(item)


def _slice(code: Sequence[Op], wanted: Iterable[Value]) -> list[Op]:
    """`code` without the arithmetic that neither its other operations nor `wanted` depend on."""
    needed, kept = set(wanted), []
    for op in reversed(code):
        if not isinstance(op, Apply) or op.result in needed:
            kept.append(op)
            needed.update(uses(op))
    return kept[::-1]


class _BlockPlanner:
    def __init__(self, planner: HostPlanner, block: Block) -> None:
        self.planner, self.block = planner, block
        self.context, self.placement = planner.context, planner.context.placement
        self.steps: list[Step] = []
        self.pending: list[Op] = []  # Serial work that is not yet launched.
        self.pending_results: set[Value] = set()
        self.pending_locals: list[Step] = []
        self.pending_reports = False
        self.position = 0
        self.deposits = {op.value: op.array for op in block.ops if isinstance(op, Deposit)}
        self.last_use = {value: k for k, op in enumerate(block.ops) for value in uses(op)}
        self.last_use.update(dict.fromkeys(block.yields, len(block.ops)))

    def plan(self, needed: Collection[int]) -> Step:
        for self.position, op in enumerate(self.block.ops):  # noqa: B020
            if isinstance(op, Deposit):
                continue  # The kernel before it has made it.
            if op in self.placement.serial:
                self.defer(op)
            elif isinstance(op, nodes.Parallel):
                self.parallel(op)
            else:
                self.add(self.host_step(op), op.results)
        self.position = len(self.block.ops)
        self.flush()
        yields = [
            self.on_host(value) if k in needed else self.planner.variable(value)
            for k, value in enumerate(self.block.yields)
        ]
        plan = {"params": self.planner.names(self.block.params), "steps": self.steps}
        return self.with_releases({**plan, "yields": yields})

    def with_releases(self, plan: Step) -> Step:
        """Say where each array variable of the block is last used, so that its memory is reused."""
        own = [*plan["params"], *(name for step in self.steps for name in step["results"])]
        last = dict.fromkeys((name for name in own if name in self.planner.arrays), plan)
        for step in self.steps:
            last.update(dict.fromkeys(last.keys() & set(_mentions(step)), step))
        last.update(dict.fromkeys(last.keys() & set(plan["yields"]), plan))
        for name, holder in last.items():
            holder.setdefault("release", []).append(name)
        return plan

    def add(self, step: Step, results: Sequence[Value] = ()) -> None:
        self.steps.append({**step, "results": self.planner.names(results)})

    def defer(self, op: Op) -> None:
        arrays = self.local_arrays(op)
        self.pending_locals += arrays
        self.pending.append(op)
        self.pending_results.update(op.results)
        self.pending_reports |= any(isinstance(inner, _REPORTS) for inner in walk([op]))

    def flush(self) -> None:
        results = (result for op in self.pending for result in op.results)
        outputs = [value for value in results if self.last_use.get(value, -1) >= self.position]
        if code := _slice(self.pending, outputs):
            launch = self.planner.launch_fields(
                entry_points.serial_kernel(self.context, code, outputs)
            )
            step = {"op": "serial", **launch, "locals": self.pending_locals}
            self.add(step | self.tape_words(code), outputs)
        self.pending, self.pending_results, self.pending_locals = [], set(), []
        self.pending_reports = False

    def ready(self, values: Sequence[Value]) -> list[str]:
        if not self.pending_results.isdisjoint(values):
            self.flush()
        return self.planner.names(values)

    def on_host(self, value: Value) -> str:
        """A variable that holds `value` as a number, read back from the device if need be."""
        (name,) = self.ready([value])
        if not self.placement.on_device(value):
            return name
        fetched = value.fresh()
        self.add({"op": "fetch", "operands": [name], "type": value.scalar.dtype.name}, [fetched])
        return self.planner.variable(fetched)

    def all_on_host(self, values: Sequence[Value]) -> list[str]:
        return list(map(self.on_host, values))

    def local_arrays(self, op: Op) -> list[Step]:
        return [
            {"words": words.width(a.result.array.element), "lengths": self.all_on_host(a.operands)}
            | ({"stack": True} if a.stack and isinstance(op, nodes.Parallel) else {})
            for a in spilled([op])
        ]

    def tape_words(self, code: Sequence[Op]) -> Step:
        """Let the host work out how much tape one thread of `code` needs."""
        with collect() as arithmetic:
            estimates = tape_estimates(code, self.placement)
        for op in arithmetic:
            self.add(self.host_step(op), op.results)
        return {"tape_words": self.planner.names(estimates)} if estimates else {}

    def parallel(self, op: nodes.Parallel) -> None:
        extents, arrays = self.all_on_host(op.extents), self.local_arrays(op)
        prologue = _slice(self.pending, uses(op))
        costs = (i.primitive.cost if isinstance(i, Apply) else _REPEATED_COST + 1 for i in prologue)
        if sum(costs) > _REPEATED_COST:
            self.flush()
            prologue = []
        parts = [self.deposits[result] for result in op.results if result in self.deposits]
        launch = entry_points.parallel_kernel(self.context, prologue, op, parts)
        step: Step = {"op": "parallel", "extents": extents, "locals": arrays}
        if isinstance(op, Cleanup) and op.standby:
            step["standby"] = op.standby
        elif (clears := self.planner.clears.get(op)) and clearing.has_room(launch):
            launch = clearing.with_slots(
                launch, clears, ("value", self.planner.variable(build.i64(0)))
            )
            step["clears"] = clears
        step |= self.planner.launch_fields(launch) | self.tape_words([op])
        results = () if parts else op.results
        if results:
            step["combine"] = self.planner.launch_fields(entry_points.combining_kernel(op))
        self.add(step, results)

    def host_step(self, op: Op) -> Step:
        names = self.planner.names
        match op:
            case Apply():
                numbers = op.operands + op.results
                self.planner.computes_floats |= any(value.scalar.is_float for value in numbers)
                step = {
                    "op": "apply",
                    "primitive": op.primitive.name,
                    "operands": names(op.operands),
                }
                return {**step, "type": op.result.scalar.dtype.name}
            case nodes.Check() | nodes.Index() | nodes.Print():
                if self.pending_reports or isinstance(op, nodes.Print):
                    self.flush()  # What comes first in the program must be reported first.
                site = self.context.site_number(sites.site_of(op))
                operands = self.all_on_host(op.operands)
                return {"op": type(op).__name__.lower(), "site": site, "operands": operands}
            case nodes.Callback():
                self.flush()
                operands = [self.on_host(op.operands[0]), *names(op.operands[1:])]
                site = self.context.site_number(sites.site_of(op))
                return {"op": "callback", "site": site, "operands": operands}
            case nodes.Alloc():
                step = {"op": "alloc", "operands": self.all_on_host(op.operands)}
                flags = {"zeroed": op.zeroed, "history": op.history}
                return {**step, "type": op.result.array.element.dtype.name, **flags}
            case nodes.Dim():
                return {"op": "length", "operands": names(op.operands), "axis": op.axis}
            case nodes.Reshape():
                lengths = self.all_on_host(op.operands[1:])
                return {"op": "reshape", "operands": names(op.operands[:1]) + lengths}
            case nodes.Retype() | nodes.Lockstep():
                return {"op": "move", "operands": names(op.operands)}
            case nodes.If() | nodes.Loop():
                return self.control(op)
        return self.history(op)

    def control(self, op: nodes.If | nodes.Loop) -> Step:
        inside = list(walk([op]))
        integer_work = all(isinstance(i, Apply | nodes.If | nodes.Loop) for i in inside)
        independent = integer_work and self.placement.serial.isdisjoint(inside)
        if not independent or not self.pending_results.isdisjoint(uses(op)):
            self.flush()
        operands = [self.on_host(op.operands[0]), *self.planner.names(op.operands[1:])]
        if isinstance(op, nodes.If):
            then, otherwise = map(self.planner.block, op.blocks)
            return {"op": "if", "operands": operands, "then": then, "else": otherwise}
        if self.context.features.addresses:
            self.planner.clears |= clearing.slot_counts(op.body.ops)
        body = self.planner.block(op.body, needed=[0])
        return {"op": "loop", "operands": operands, "descending": op.descending, "body": body}

    def history(self, op: Op) -> Step:
        record = op.operands + op.results
        size = sum(8 if field.is_array else field.scalar.bytes for field in record)
        match op:
            case nodes.Push():
                return {"op": "push", "operands": self.ready(op.operands), "bytes": size}
            case nodes.Pop():
                return {"op": "pop", "bytes": size}
            case nodes.HistoryUsed():
                if self.placement.device_slots:
                    self.flush()
                return {"op": "history_used"}
        assert isinstance(op, nodes.HistoryBudget), f"{type(op).__name__} reached a back end"
        return {"op": "history_budget"}
