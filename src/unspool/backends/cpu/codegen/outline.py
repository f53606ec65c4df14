"""Outlining of elementary functions: their rare paths, and all in programs too large to expand."""

from __future__ import annotations

from collections import Counter

from unspool import maths
from unspool.analysis.uniformity import Linear, Uniformity
from unspool.backends.cpu.codegen import views
from unspool.backends.cpu.codegen.accessors import DirectAccessor
from unspool.backends.cpu.codegen.arithmetic import NATIVE_TO_AVX512
from unspool.backends.cpu.codegen.sampling import Sampler
from unspool.backends.cpu.codegen.serial import ScalarEmitter
from unspool.backends.cpu.codegen.services import OPERAND_BYTES, Outlined, Registry, Services
from unspool.backends.cpu.codegen.vector import VectorEmitter
from unspool.backends.cpu.schedule.costs import VectorPlan
from unspool.backends.cpu.schedule.facts import FunctionFacts
from unspool.backends.cpu.target import Target
from unspool.backends.llvm.code import Module
from unspool.backends.llvm.values import i64
from unspool.ir import build, nodes
from unspool.ir.core import Apply, Function, Primitive, Value
from unspool.ir.traverse import walk
from unspool.ir.types import Array

_MOST_EXPANDED_COST = 3000
_FEWEST_USES, _LEAST_COST = 8, 12


def _native(target: Target) -> list[Primitive]:
    return [*NATIVE_TO_AVX512] * target.has_mask_registers


def expanded(function: Function, target: Target) -> FunctionFacts:
    """Expand the elementary functions, but for those that are better called."""
    applied = (op.primitive for op in walk(function.body.ops) if isinstance(op, Apply))
    uses = Counter(p for p in applied if p in maths.EXPANSIONS and p.cost >= _LEAST_COST)
    keep = [*maths.RARE, *_native(target)]
    if sum(primitive.cost * count for primitive, count in uses.items()) > _MOST_EXPANDED_COST:
        keep += [primitive for primitive, count in uses.items() if count >= _FEWEST_USES]
    return FunctionFacts(maths.expand(function, keep), target)


def define(wanted: Outlined, target: Target, module: Module) -> None:
    *inputs, output = wanted.primitives[0].types(wanted.scalar)

    def apply_to_all(*arrays: Value) -> None:
        def one(i: Value) -> None:
            operands = [build.load(array, [i]) for array in arrays[: len(inputs)]]
            for primitive, array in zip(wanted.primitives, arrays[len(inputs) :], strict=True):
                build.store(array, [i], primitive(*operands))

        build.parallel([wanted.lanes], one)

    types = [
        Array(scalar, (wanted.lanes,)) for scalar in inputs + [output] * len(wanted.primitives)
    ]
    function = maths.expand(build.function("outlined", types, apply_to_all), _native(target))
    facts = FunctionFacts(function, target)
    (loop,) = (op for op in facts.ops if isinstance(op, nodes.Parallel))
    with wanted.symbol.define(module) as (context, operands):
        services = Services(context, Registry())
        serial = ScalarEmitter(services, Sampler.of_kernel(services.context, facts, loop))
        for k, param in enumerate(facts.function.body.params):
            data = operands + k * OPERAND_BYTES
            serial.views[param] = views.dense(param.array.element, data, [i64(wanted.lanes)])
        if wanted.lanes == 1:
            serial.bind(loop.body.params, [i64(0)])
            serial.block(loop.body)
        else:
            uniformity = Uniformity([loop], dict.fromkeys(loop.body.params, Linear(1)))
            vectors = VectorPlan([loop], uniformity, wanted.scalar.bits, wanted.lanes)
            vector = VectorEmitter(serial, vectors, facts, DirectAccessor(serial))
            vector.bind(loop.body.params, [i64(0)])
            vector.block(loop.body)
