"""Links compiled functions with the native runtime, and the runtime with Python."""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
from collections.abc import Iterable
from typing import Any

from unspool.backends.llvm import loader

# Places in NumPy's table of C functions, which never change.
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}


_METH_VARARGS = 1
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def _python_symbol(name: str) -> int:
    if name not in _NUMPY_FUNCTIONS:
        return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return int(table[_NUMPY_FUNCTIONS[name]])


class Runtime:
    """The one copy of the runtime in this process. Its workers and buffers outlive everything."""

    def __init__(self, code: bytes, imports: Iterable[str], exports: Iterable[str]) -> None:
        exports = list(exports)
        self._table = loader.load([code], {name: _python_symbol(name) for name in imports}, exports)
        self._symbols = {name: self._table[name] for name in exports}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

        self.add_user = self._function("add_user")
        self.drop_user = self._function("drop_user")
        # A `PyMethodDef`: its name, its code, and that it takes a tuple.
        self._name = ctypes.create_string_buffer(b"compiled function")
        self._method = (ctypes.c_void_p * 4)(
            ctypes.addressof(self._name), self.address("call_from_python"), _METH_VARARGS, None
        )
        self._note_main_thread()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def address(self, name: str) -> int:
        return self._symbols[f"unspool_{name}"]

    def _function(self, name: str, *params: Any) -> Any:
        return ctypes.PYFUNCTYPE(None, *params)(self.address(name))

    def _note_main_thread(self) -> None:
        self._function("set_main_thread", ctypes.c_uint64)(threading.main_thread().ident)

    def _after_fork(self) -> None:
        self._function("forget_threads")()
        self._function("unlock_buffers")()
        self._function("forget_library_calls")()
        self._note_main_thread()

    def builtin(self, owner: tuple[object, ...]) -> Any:
        """`call_from_python` as a Python function, which keeps its `owner` alive."""
        return _new_builtin(self._method, owner, None)

    def link(self, objects: Iterable[bytes], entry: str) -> loader.SymbolTable:
        return loader.load(objects, self._symbols, [entry])


_lock = threading.Lock()
_runtime: Runtime | None = None


def runtime(code: bytes, imports: Iterable[str], exports: Iterable[str]) -> Runtime:
    """Every artifact carries the runtime, and the first to be loaded supplies it."""
    global _runtime
    with _lock:
        _runtime = _runtime or Runtime(code, imports, exports)
        return _runtime


def work_done() -> int:
    """Estimated cycles of all the jobs and products so far, summed over the threads."""
    count = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    return int(count(_runtime.address("count_work"))(0)) if _runtime else 0
