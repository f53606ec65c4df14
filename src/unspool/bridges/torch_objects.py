"""How PyTorch's objects are taken apart and written. Importing this does not import PyTorch.

Any compiled function can be given a module or a tensor, with or without `unspool.torch`.
"""

from __future__ import annotations

import sys
from typing import Any

from unspool import trees


def module_parts(module: Any, nn: Any) -> trees.Parts:
    """What a module shows as attributes, without its bookkeeping."""
    if isinstance(module, (nn.ParameterDict, nn.ModuleDict)):
        return dict, tuple(module.keys()), list(module.values())
    if isinstance(module, (nn.ParameterList, nn.ModuleList)):
        return list, tuple(range(len(module))), list(module)
    own, tables = module.__dict__, ("_parameters", "_buffers", "_modules")
    held = [key for table in tables for key in own.get(table, ())]
    keys = (*held, *(key for key in own if not key.startswith("_")))
    return type(module), keys, [getattr(module, key) for key in keys]


class PyTorch(trees.Framework):
    def owns(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))

    def parts(self, value: Any) -> trees.Parts:
        return module_parts(value, sys.modules["torch.nn"])

    def note_write(self, array: Any) -> None:
        """A backward pass that saved the tensor must see that it has changed."""
        if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
            torch.autograd.graph.increment_version(array)

    def example(self, length: Any) -> Any:
        """`torch.compile` hands over symbols, which `int` would pin to their present value."""
        return length.node.hint if hasattr(length, "node") else length


trees.FRAMEWORKS.append(PyTorch())
