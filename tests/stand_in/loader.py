"""Compiles, for the host, the LLVM module from which a piece of PTX was made."""

import ctypes
import functools
import re
from ctypes import CFUNCTYPE, c_char_p, c_size_t, c_uint, c_void_p

import llvmlite.binding as llvm

from unspool.backends.llvm import toolchain

_MARK = "// llvm: "
_KERNEL = re.compile(r"^define ptx_kernel void @(\w+)\((.*?)\) convergent", re.M)
_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)\s*\.maxntid (\d+)", re.S)
_INTRINSIC = re.compile(r"@llvm\.(nvvm[\w.]+)")
_GLOBAL = r"ptr addrspace\(1\) (?P<address>%\w+)"
_ACCESSES = {
    "load": re.compile(rf"^ +%\w+ = load (?P<type>\w+), {_GLOBAL}", re.M),
    "store": re.compile(rf"^ +store (?P<type>\w+) \S+, {_GLOBAL}", re.M),
    "atomicrmw": re.compile(rf"^ +%\w+ = atomicrmw \w+ {_GLOBAL}, (?P<type>\w+)", re.M),
}
_BYTES = {"i8": 1, "i16": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}


class _Function(ctypes.Structure):
    _fields_ = (("kernel", c_void_p), ("kinds", c_char_p), ("most_threads", c_uint))


def as_comments(text):
    return "".join(f"{_MARK}{line}\n" for line in text.splitlines())


def _guarded(kind, found):
    size = _BYTES[found["type"]]
    return f"  call void @before_{kind}(ptr {found['address']}, i64 {size})\n{found[0]}"


def _thunk(name, params):
    """A function that calls the kernel with parameters from an array of 8-byte slots."""
    types = [param.rpartition(" ")[0] for param in params.split(", ")]
    lines = [f"define void @call_{name}(ptr %slots) {{"]
    for k, type in enumerate(types):
        lines += [
            f"%s{k} = getelementptr i64, ptr %slots, i64 {k}",
            f"%p{k} = load {type}, ptr %s{k}",
        ]
    arguments = ", ".join(f"{type} %p{k}" for k, type in enumerate(types))
    return "\n".join([*lines, f"call void @{name}({arguments})", "ret void", "}\n"])


def _for_host(text):
    text += "".join(_thunk(*kernel) for kernel in _KERNEL.findall(text))
    for kind, pattern in _ACCESSES.items():
        text = pattern.sub(functools.partial(_guarded, kind), text)
        text += f"declare void @before_{kind}(ptr, i64)\n"
    text = _INTRINSIC.sub(lambda found: "@" + found[1].replace(".", "_"), text)
    return re.sub(r' ptx_kernel| addrspace\(\d\)| syncscope\("device"\)', "", text)


def _kinds(params):
    """What the driver knows of a kernel's parameters, which it reads from the PTX."""
    declared = [line for line in params.splitlines() if ".param" in line]
    return "".join("p" if ".ptr" in p else "4" if "32 " in p else "8" for p in declared).encode()


class _Module:
    def __init__(self, library, ptx):
        lines = (line.removeprefix(_MARK) for line in ptx.splitlines() if line.startswith(_MARK))
        text = _for_host("\n".join(lines) + "\n")
        for name in re.findall(r"^declare \w+ @(\w+)", text, re.M):
            llvm.add_symbol(name, ctypes.cast(getattr(library, name), c_void_p).value)
        host = (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
        machine = toolchain.target_machine(llvm.get_process_triple(), *host, opt=0, jit=True)
        self.engine = llvm.create_mcjit_compiler(toolchain.optimized(text, machine), machine)
        self.engine.finalize_object()
        self.functions = {
            name: _Function(
                self.engine.get_function_address(f"call_{name}"), _kinds(params), int(most)
            )
            for name, params, most in _ENTRY.findall(ptx)
        }


def attach(library):
    modules = [None]

    @CFUNCTYPE(c_size_t, c_char_p)
    def load(ptx):
        if _MARK.encode() not in ptx:
            return 0
        modules.append(_Module(library, ptx.decode()))
        return len(modules) - 1

    @CFUNCTYPE(c_void_p, c_size_t, c_char_p)
    def lookup(module, name):
        function = modules[module].functions.get(name.decode())
        return function and ctypes.addressof(function)

    library.callbacks = {"stand_in_load": load, "stand_in_lookup": lookup}
    for name, callback in library.callbacks.items():
        c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value
