"""LLVM itself: parsing and optimising a module's text."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def target_machine(triple: str, cpu: str = "", features: str = "", **options: Any) -> Any:
    _initialize()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, **options)


def optimized(text: str, machine: Any) -> Any:
    """The module, ready for `machine.emit_object` or `emit_assembly`.

    The text is already numbered and hoisted, so this only promotes variables and tidies up.
    """
    head = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    module = llvm.parse_assembly(head + text, llvm.create_context())
    # Its context frees it. Were both to, a garbage collection could run them in the wrong order.
    module._owned = True
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module
