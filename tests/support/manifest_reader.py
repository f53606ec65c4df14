"""A reader of the manifest, as an engine's author would write one from the manual.

It shares no code with unspool's driver, and runs exported PTX on the simulator.
"""

import ctypes
import json
import math
from typing import NamedTuple

import numpy as np
import stand_in
from stand_in.loader import LoadedModule

from unspool.ir.core import PRIMITIVES
from unspool.ir.types import scalar_of

MOST_THREADS, TAPE_ROOM, BUDGET, STACK_ROWS = 300, 4096, 2**24, 64


class Cell(NamedTuple):
    address: int


class FailedSite(Exception):
    pass


def _words(count):
    return np.full(max(count, 1), 0xFFFFFFFF, np.uint32)


class Reader:
    def __init__(self, files, prefix=""):
        self.manifest = json.loads(files[f"{prefix}manifest.json"])
        self.module = LoadedModule(files[f"{prefix}kernels.ptx"])
        assert self.manifest["version"] in (1, 2)

    def __call__(self, *arguments):
        manifest = self.manifest
        self.launched, self.stack, self.held = [], [], 0
        self.state, self.next_cell = _words(2**16), manifest["first_cell"]
        self.state[: self.next_cell] = 0
        self.serial_tape = _words(TAPE_ROOM)
        self.variables = {
            name: np.dtype(c["type"]).type(
                c["value"] == "True" if c["type"] == "bool" else c["value"]
            )
            for name, c in manifest["constants"].items()
        }
        given = [
            value if "shape" in param else np.dtype(param["type"]).type(value)
            for value, param in zip(arguments, manifest["parameters"], strict=True)
        ]
        results = self.block(manifest["host"], given)
        self.wait()
        return [
            self.number(v, r["type"]) for v, r in zip(results, manifest["results"], strict=True)
        ]

    def wait(self):
        if self.state[0]:
            raise FailedSite(self.manifest["sites"][self.state[1]]["kind"])

    def number(self, value, type):
        if not isinstance(value, Cell):
            return value
        self.wait()
        return self.state[value.address : value.address + 2].view(type)[0]

    def block(self, block, arguments):
        self.variables.update(zip(block["params"], arguments, strict=True))
        for step in block["steps"]:
            operands = [self.variables[name] for name in step.get("operands", ())]
            self.variables.update(zip(step["results"], self.step(step, operands), strict=True))
            self.release(step)
        yields = [self.variables[name] for name in block["yields"]]
        self.release(block)
        return yields

    def release(self, holder):
        for name in holder.get("release", ()):
            del self.variables[name]

    def step(self, step, operands):
        match step["op"], operands:
            case "parallel" | "serial", _:
                return self.grid(step)
            case "fetch", [value]:
                return [self.number(value, step["type"])]
            case "alloc", lengths:
                fill = 0 if step["zeroed"] else 1
                return [np.full([max(n, 0) for n in lengths], fill, step["type"])]
            case "length", [array]:
                return [np.int64(array.shape[step["axis"]])]
            case "reshape", [array, *lengths]:
                return [array.reshape(lengths)]
            case "move", _:
                return operands
            case "apply", _:
                kinds = {np.dtype(step["type"]).kind, *(x.dtype.kind for x in operands)}
                assert "f" not in kinds or self.manifest["version"] > 1
                return [PRIMITIVES[step["primitive"]].evaluate(scalar_of(step["type"]), *operands)]
            case "check", [holds, *_] if holds:
                return []
            case "index", [i, n] if -n <= i < n:
                return [i % n]
            case "check" | "index", _:
                self.wait()
                raise FailedSite(self.manifest["sites"][step["site"]]["kind"])
            case "if", [condition]:
                return self.block(step["then" if condition else "else"], [])
            case "loop", [limit, *carried]:
                trips = 0
                for k in range(limit)[:: -1 if step["descending"] else 1]:
                    stop, *carried = self.block(step["body"], [np.int64(k), *carried])
                    trips += 1
                    if stop:
                        break
                return [np.int64(trips), *carried]
            case "push", _:
                self.stack.append(operands)
                self.held += step["bytes"]
                return []
            case "pop", _:
                self.held -= step["bytes"]
                return self.stack.pop()
            case "history_used", _:
                return [np.int64(self.held)]
            case "history_budget", _:
                return [np.int64(BUDGET)]
        raise AssertionError(f"the manual has no step {step['op']}")

    def product(self, names):
        return math.prod(max(int(self.variables[name]), 0) for name in names)

    def local_words(self, array):
        if self.manifest["version"] > 1 and array.get("stack"):
            return array["words"] * STACK_ROWS * self.product(array["lengths"][1:])
        return array["words"] * self.product(array["lengths"])

    def grid(self, step):
        iterations = self.product(step.get("extents", ()))
        threads = max(min(iterations, MOST_THREADS), 1)
        groups = -(-threads // self.manifest["kernels"][step["kernel"]]["group_size"])
        cells = [Cell(self.next_cell + 2 * k) for k in range(len(step["results"]))]
        self.next_cell += 2 * len(cells)
        sizes = [threads * self.local_words(a) for a in step["locals"]]
        buffers = {
            "state": self.state,
            "partials": _words(2 * groups * len(cells)),
            "tape": self.serial_tape if step["op"] == "serial" else _words(threads * TAPE_ROOM),
            "locals": _words(sum(sizes)),
        }
        scalars = {
            "result": lambda k: cells[k].address,
            "local": lambda k: sum(sizes[:k]),
            "value": lambda v: 0 if isinstance(self.variables[v], Cell) else self.variables[v],
            "cell": lambda v: getattr(self.variables[v], "address", -1),
            "length": lambda v, axis: self.variables[v].shape[axis],
            "stride": lambda v, axis: self.variables[v].strides[axis] // self.variables[v].itemsize,
            "offset": lambda v: 0,
            "threads": lambda: threads,
            "groups": lambda: groups,
            "rounds": lambda: iterations // threads,
            "remainder": lambda: iterations % threads,
            "tape_room": lambda: TAPE_ROOM,
            "tape_number": lambda: 0,
            "history_budget": lambda: BUDGET,
            "history_used": lambda: self.held,
        }
        if self.manifest["version"] > 1:
            scalars["stack_rows"] = lambda: STACK_ROWS
        self.launch(step, groups, buffers, scalars)
        if cells and groups > 1:
            self.launch(step["combine"], 1, buffers, scalars)
        return cells

    def launch(self, call, groups, buffers, scalars):
        form = self.manifest["kernels"][call["kernel"]]
        arrays = [
            self.variables[s[1]] if s[0] == "array" else buffers[s[0]] for s in call["buffers"]
        ]
        parameters = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        for (kind, *details), scalar in zip(call["scalars"], form["scalars"], strict=True):
            parameters.append(
                np.ctypeslib.as_ctypes(np.array(scalars[kind](*details), scalar["type"]))
            )
        kernel = self.module.kernel(call["kernel"])
        assert stand_in.run_on_host(kernel, groups, form["group_size"], parameters) == 0
        self.launched.append(call["kernel"])
