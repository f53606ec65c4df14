"""Calling compiled code from Python. `abi` describes the frame that this fills and reads."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unspool.backends import sites
from unspool.backends.cpu import abi, linker
from unspool.backends.cpu.abi import Call, Status
from unspool.backends.cpu.records import WORD
from unspool.backends.protocol import Artifact
from unspool.errors import HistoryOverflow

_ARRAY_FIELDS = object.__basicsize__  # Where an ndarray has the layout of an `abi.Argument`.
_Printer = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)
_restore_exception = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(
    ("PyErr_Restore", ctypes.pythonapi)
)


def thread_count() -> int:
    setting = os.environ.get("UNSPOOL_NUM_THREADS", "").strip()
    if not setting:
        usable = getattr(os, "sched_getaffinity", None)
        return len(usable(0)) if usable else os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"UNSPOOL_NUM_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


def _word(dtype: str) -> str:
    """The `struct` format of a scalar at the start of a word."""
    type = np.dtype(dtype)
    letter = {"int64": "q", "uint64": "Q"}.get(dtype, type.char)
    return f"{letter}{WORD - type.itemsize}x"


def _fitted(word: Any, dtype: str) -> Any:
    """A Python float too large for a float32 is an infinity."""
    with np.errstate(over="ignore"):
        return np.dtype(dtype).type(word).item()


def _details(site: sites.Site, address: int) -> list[Any]:
    words = ctypes.string_at(address, WORD * len(site["details"]))
    return [np.frombuffer(words, dtype, 1, WORD * k)[0] for k, dtype in enumerate(site["details"])]


def _printer(all_sites: Sequence[sites.Site]) -> Any:
    def write(number: int, address: int) -> None:
        site = all_sites[number]
        print(site["message"].format(*_details(site, address)), end="")

    return _Printer(write)


class Executable:
    """For callers without Python: `entry`, `recycle` and `printer` are native addresses."""

    def __init__(self, artifact: Artifact, raisable: Mapping[str, type[BaseException]]) -> None:
        manifest, split = artifact.manifest, artifact.manifest["runtime_bytes"]
        runtime = linker.runtime(artifact.code[:split], manifest["imports"], manifest["exports"])
        self._library = runtime.link(artifact.code[split:], abi.ENTRY.name)
        self._to_numpy = runtime.to_numpy
        runtime.add_user()
        weakref.finalize(self, runtime.drop_user).atexit = False

        self._sites, self._raisable = manifest["sites"], raisable
        self._print = _printer(self._sites)
        self.entry: int = self._library[abi.ENTRY.name]
        self.recycle = runtime.address("recycle")
        self.printer = ctypes.cast(self._print, ctypes.c_void_p).value
        self.threads = thread_count()
        self.peak_history = 0  # Bytes, in the last run.
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.entry)
        self._lay_out(manifest["params"], manifest["results"])

    def _lay_out(self, params: list[list[Any]], results: list[list[Any]]) -> None:
        """Each parameter and result is a dtype and a rank, which is None for a scalar."""
        ranks = [rank for _, rank in results]
        *self.result_offsets, self._details_offset = abi.result_offsets(len(params), ranks)
        most_details = max((len(site["details"]) for site in self._sites), default=0)
        self.frame_bytes = self._details_offset + WORD * most_details
        self._frame = ctypes.c_int64 * (self.frame_bytes // WORD)

        def words(values: list[list[Any]]) -> str:
            return "".join(_word(dtype) if rank is None else "Q" for dtype, rank in values)

        self._pack = struct.Struct(
            f"=qqQ{Call.size - Call.status.offset}x{words(params)}"
        ).pack_into
        skipped = self._details_offset if not results else self.result_offsets[0]
        layout = f"={Call.status.offset}xqq{skipped - Call.exception.offset}x"
        layout += "".join(f"{words([result])}{WORD * (result[1] or 0)}x" for result in results)
        self._unpack = struct.Struct(layout).unpack_from
        self._param_types = [dtype if rank is None else "uint64" for dtype, rank in params]
        self._array_params = [k for k, (_, rank) in enumerate(params) if rank is not None]
        self._array_results = [
            (k, self.result_offsets[k], np.dtype(dtype), rank)
            for k, (dtype, rank) in enumerate(results)
            if rank is not None
        ]

    def __call__(self, arguments: Sequence[Any], memory: int) -> list[Any]:
        words = list(arguments)
        for k in self._array_params:
            words[k] = id(words[k]) + _ARRAY_FIELDS
        frame = self._frame()
        try:
            self._pack(frame, 0, memory, self.threads, self.printer, *words)
        except (OverflowError, struct.error):
            words = list(map(_fitted, words, self._param_types))
            self._pack(frame, 0, min(memory, sys.maxsize), self.threads, self.printer, *words)
        self._run(frame)
        status, self.peak_history, *results = self._unpack(frame)
        if status:
            raise self.exception(ctypes.addressof(frame))
        made: dict[int, Any] = {}
        for k, offset, dtype, rank in self._array_results:
            owner = results[k]
            if owner & 1 or owner in made:
                array = arguments[owner >> 1] if owner & 1 else made[owner]
                shape = struct.unpack_from(f"{rank}q", frame, offset + abi.Result.size)
                results[k] = array if array.shape == shape else array.reshape(shape)
            else:
                place = ctypes.addressof(frame) + offset
                results[k] = made[owner] = self._to_numpy(place, np.ndarray, dtype, rank)
        return results

    def exception(self, frame: int) -> BaseException:
        """What ended the call whose frame is at this address."""
        status = ctypes.c_int64.from_address(frame + Call.status.offset).value
        if status == Status.NO_MEMORY:
            return MemoryError("the compiled function could not allocate the memory that it needs")
        if status == Status.HISTORY_OVERFLOW:
            return HistoryOverflow()
        if status == Status.INTERRUPTED:
            try:
                _restore_exception(
                    *(ctypes.c_void_p * 3).from_address(frame + Call.exception.offset)
                )
            except BaseException as raised_by_handler:
                return raised_by_handler.with_traceback(None)
        site = self._sites[status - Status.FAILED]
        details = _details(site, frame + self._details_offset)
        return sites.exception_at(site, details, self._raisable)
