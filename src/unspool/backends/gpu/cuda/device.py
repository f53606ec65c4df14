"""One NVIDIA GPU, in the primary context that PyTorch and CuPy use too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unspool.backends.gpu.cuda import ptx
from unspool.backends.gpu.cuda.driver import CONSTANTS, driver
from unspool.backends.gpu.cuda.graphs import GraphPlayer
from unspool.backends.gpu.device import DeviceError, Limits
from unspool.backends.gpu.driver.arrays import DeviceArray
from unspool.backends.gpu.kernel import Kernel, Signature
from unspool.dlpack import LEGACY_STREAM

_TEXT_BYTES = 4096
_DEFERRED_SHARE = 8  # Memory that waits for borrowers takes at most one part in so many.
_POPPED = ctypes.pointer(ctypes.c_void_p())  # Nothing reads it.


@dataclass(eq=False)
class _CudaModule:
    device: CudaDevice
    handle: int

    def __del__(self) -> None:
        self.device.discard("cuModuleUnload", self.handle)


@dataclass(frozen=True)
class _CudaKernel:
    module: _CudaModule
    function: int


@dataclass(frozen=True)
class _DeferredLoans:
    """Arrays whose borrowers have let go, but may have work queued until `event` is complete."""

    event: int
    arrays: list[DeviceArray]


class _Session:
    """A `contextmanager` at a third of the cost, for `steps` that need not see the exception.

    If Ctrl-C lands in one of these methods, the generator's finaliser still ends the session.
    """

    __slots__ = ("steps",)
    steps: Iterator[None]

    def __enter__(self) -> None:
        next(self.steps)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        next(self.steps, None)


class CudaDevice:
    """Fits `device.Gpu`. Memory is an address, and a session usually ends with a wait."""

    name = "cuda"
    features = ptx.FEATURES
    _is_exiting = staticmethod(sys.is_finalizing)  # A late finaliser finds this module emptied.

    def __init__(self, ordinal: int) -> None:
        self.driver = cuda = driver()
        if ordinal >= (count := cuda.get("cuDeviceGetCount")):
            raise DeviceError(
                f"there is no CUDA device {ordinal}: the driver sees {count}\n"
                'hint: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use device="cpu"'
            )
        self._device = cuda.get("cuDeviceGet", ordinal)
        self._model = self._name()
        capability = self._capability()
        major, minor = divmod(cuda.get("cuDriverGetVersion") // 10, 100)
        self.description = f"{self._model} (device {ordinal}, {capability}, CUDA {major}.{minor})"
        resident = self._attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        self.limits = Limits(
            buffer_bytes=cuda.get("cuDeviceTotalMem_v2", self._device),
            threads=self._attribute("MULTIPROCESSOR_COUNT") * resident,
        )
        self._context = cuda.get("cuDevicePrimaryCtxRetain", self._device)
        with self._current():
            # It waits for the default stream, where a borrower of our arrays may be writing them.
            self.own_stream: int = cuda.get("cuStreamCreate", CONSTANTS["CU_STREAM_DEFAULT"])
            self.capture_stream: int = cuda.get(
                "cuStreamCreate", CONSTANTS["CU_STREAM_NON_BLOCKING"]
            )
            self._event = self._new_event()
        # Without these, as on some virtual GPUs, freeing memory waits for the whole device.
        self._has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        self._lock = threading.RLock()
        self._stream: int | None = None  # Of the session that is open.
        self._thread: int | None = None  # Likewise.
        self._busy = False  # Whether that stream has had work since the last wait.
        self._left_running = False  # Whether `own_stream` follows work that nothing waited for.
        self._in_flight: list[object] = []  # The owners of memory that its commands use.
        self._returned: list[tuple[int, DeviceArray | None]] = []  # See `retire`.
        self._deferred: deque[_DeferredLoans] = deque()  # The oldest first.
        self._deferred_bytes = 0
        self._idle_events: list[int] = []

    def _attribute(self, name: str) -> int:
        code = CONSTANTS[f"CU_DEVICE_ATTRIBUTE_{name}"]
        return int(self.driver.get("cuDeviceGetAttribute", code, self._device))

    def _name(self) -> str:
        name = ctypes.create_string_buffer(_TEXT_BYTES)
        self.driver.call("cuDeviceGetName", name, _TEXT_BYTES, self._device)
        return name.value.decode(errors="replace")

    def _capability(self) -> str:
        found = tuple(self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        text = "compute capability {}.{}".format(*found)
        if found < ptx.CAPABILITY:
            needed = "{}.{}".format(*ptx.CAPABILITY)
            raise DeviceError(
                f"{self._model} has {text}, and unspool needs {needed}\n"
                'hint: use device="vulkan" on this GPU'
            )
        return text

    def identity(self) -> str:
        return f"ptx {ptx.CAPABILITY} {self._model}"

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        return ptx.assembly(ptx.module_text(kernels)).encode()

    def _push_context(self) -> None:
        if os.getpid() != self.driver.process:
            raise DeviceError(
                "CUDA was started before this process was forked, and does not survive that\n"
                "hint: start workers with multiprocessing's 'spawn' method"
            )
        self.driver.call("cuCtxPushCurrent_v2", self._context)

    def _pop_context(self) -> None:
        self.driver.call("cuCtxPopCurrent_v2", _POPPED)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._push_context()
        try:
            yield
        finally:
            self._pop_context()

    def session(self, *streams: int | None, wait: bool = True) -> _Session:
        """Work that it does not `wait` for comes before that of any later session, or `free`."""
        session = _Session()
        session.steps = self._session(streams, wait)
        return session

    def _session(self, streams: Sequence[int | None], wait: bool) -> Iterator[None]:
        self._push_context()
        try:
            with self._lock:
                if self._stream is not None:
                    yield from self._nested_session(streams, wait)
                    return
                try:
                    self._stream, self._thread = self.own_stream, threading.get_ident()
                    if streams and any(streams):
                        self._stream = next(filter(None, streams))
                        self._follow((*streams, self.own_stream) if self._left_running else streams)
                    if self._returned:
                        self._follow_borrowers()
                    if self._deferred:
                        self._reclaim(self.limits.buffer_bytes // _DEFERRED_SHARE)
                    yield
                finally:
                    try:
                        if self._busy:
                            (self._wait if wait else self._leave_running)()
                    finally:
                        self._stream = self._thread = None
        finally:
            self._pop_context()

    def _nested_session(self, streams: Sequence[int | None], wait: bool) -> Iterator[None]:
        """Its work goes to the stream that is open, so the caller's stream has to follow that."""
        self._follow(streams)
        try:
            yield
        finally:
            if wait:
                self._wait()
            elif (own := next(filter(None, streams), None)) and own != self._stream:
                self._order(self._stream, own)

    def busy_stream(self) -> int:
        """The session's stream, which the caller is about to give work."""
        assert self._stream is not None, "a command outside a session"
        self._busy = True
        return self._stream

    def _wait(self) -> None:
        if self._busy:
            self.driver.call("cuStreamSynchronize", self._stream)
            self._busy = self._left_running = False
            self._in_flight.clear()

    def _leave_running(self) -> None:
        self._order(self._stream, self.own_stream)
        self._busy, self._left_running = False, True

    def _follow(self, streams: Iterable[int | None]) -> None:
        """Order the session's work after what these streams hold now. The host does not wait."""
        for other in streams:
            if other and other != self._stream:
                self._order(other, self.busy_stream())

    def _order(self, earlier: int | None, later: int) -> None:
        self.driver.call("cuEventRecord", self._event, earlier)
        self.driver.call("cuStreamWaitEvent", later, self._event, 0)

    def retire(self, stream: int, loan: DeviceArray) -> None:
        """Keep `loan` until its memory cannot be reused ahead of a borrower's work on `stream`."""
        if stream == LEGACY_STREAM:
            self._returned.append((stream, None))
            if self._stream is None:  # The next session follows it, and so does `own_stream`.
                return
        self._returned.append((stream, loan))

    def _follow_borrowers(self) -> None:
        returned = [self._returned.pop() for _ in range(len(self._returned))]
        self._follow({stream for stream, _ in returned} & {LEGACY_STREAM})
        if any(stream == self._stream for stream, _ in returned):
            self.busy_stream()  # Even a session with no work must wait for theirs.
        known = LEGACY_STREAM, self._stream
        if arrays := [a for stream, a in returned if a is not None and stream not in known]:
            self._defer(arrays)

    def _defer(self, arrays: list[DeviceArray]) -> None:
        """Their borrowers' streams may be destroyed, so only the context's event can cover them."""
        cuda = self.driver
        if not cuda.has("cuCtxRecordEvent"):
            cuda.call("cuCtxSynchronize")
            return
        event = self._idle_events.pop() if self._idle_events else self._new_event()
        cuda.call("cuCtxRecordEvent", self._context, event)
        self._deferred.append(_DeferredLoans(event, arrays))
        self._deferred_bytes += sum(array.allocation.size for array in arrays)

    def _reclaim(self, most_bytes: int) -> None:
        """Let go of what borrowers have done with. Follow their work if more than this is left."""
        while self._deferred:
            oldest = self._deferred[0]
            if not self.driver.is_complete(oldest.event):
                if self._deferred_bytes <= most_bytes:
                    return
                self.driver.call("cuStreamWaitEvent", self.busy_stream(), oldest.event, 0)
            self._deferred_bytes -= sum(array.allocation.size for array in oldest.arrays)
            self._idle_events.append(self._deferred.popleft().event)

    def _new_event(self) -> int:
        return int(self.driver.get("cuEventCreate", CONSTANTS["CU_EVENT_DISABLE_TIMING"]))

    def keep(self, owner: object) -> None:
        self._in_flight.append(owner)

    def discard(self, function: str, *arguments: int) -> None:
        """Call a function that destroys something. For finalisers, so it never raises."""
        if self._is_exiting():
            return
        with contextlib.suppress(DeviceError), self._current():
            self.driver.call(function, *arguments)

    def load(self, code: bytes, signatures: Mapping[str, Signature]) -> Mapping[str, _CudaKernel]:
        if not signatures:
            return {}
        log = ctypes.create_string_buffer(_TEXT_BYTES)
        options = {
            CONSTANTS["CU_JIT_ERROR_LOG_BUFFER"]: ctypes.addressof(log),
            CONSTANTS["CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"]: _TEXT_BYTES,
        }
        keys = (ctypes.c_int * len(options))(*options)
        values = (ctypes.c_void_p * len(options))(*options.values())
        try:
            handle = self.driver.get("cuModuleLoadDataEx", bytes(code), len(options), keys, values)
        except DeviceError as error:
            raise DeviceError(f"{error}\n{log.value.decode(errors='replace')}".strip()) from None
        module = _CudaModule(self, handle)
        find = functools.partial(self.driver.get, "cuModuleGetFunction", handle)
        return {name: _CudaKernel(module, find(name.encode())) for name in signatures}

    def player(
        self, entries: Mapping[str, _CudaKernel], signatures: Mapping[str, Signature]
    ) -> GraphPlayer:
        kernels = [
            (entries[name].function, form["group_size"]) for name, form in signatures.items()
        ]
        return GraphPlayer(self, kernels, entries)

    def allocate(self, size: int) -> int:
        try:
            if self._has_pools:
                return int(self.driver.get("cuMemAllocAsync", size, self.busy_stream()))
            return int(self.driver.get("cuMemAlloc_v2", size))
        except MemoryError:
            self._reclaim(0)  # The caller clears its pools and tries again.
            raise

    def free(self, memory: int) -> None:
        """Only the session's own thread can let go of memory that its commands use."""
        in_session = self._thread is not None and self._thread == threading.get_ident()
        stream = (self._stream if in_session else None) or self.own_stream
        if self._has_pools:
            self.discard("cuMemFreeAsync", memory, stream)
        else:
            self.discard("cuStreamSynchronize", stream)
            self.discard("cuMemFree_v2", memory)

    def upload(self, memory: int, data: np.ndarray) -> None:
        self._in_flight.append(data)
        source, stream = data.ctypes.data, self.busy_stream()
        self.driver.call("cuMemcpyHtoDAsync_v2", memory, source, data.nbytes, stream)

    def download(self, memory: int, offset: int, size: int, wait: bool = True) -> np.ndarray:
        self._in_flight.append(data := np.empty(size, np.uint8))
        target, stream = data.ctypes.data, self.busy_stream()
        self.driver.call("cuMemcpyDtoHAsync_v2", target, memory + offset, size, stream)
        if wait:
            self._wait()
        return data

    def read(self, memory: int, size: int, target: ctypes.Array[ctypes.c_char]) -> None:
        self.driver.call("cuMemcpyDtoHAsync_v2", target, memory, size, self.busy_stream())
        self._wait()

    def flush(self) -> None:
        """A stream starts each command as it comes."""

    def zero(self, memory: int, size: int) -> None:
        self.driver.call("cuMemsetD8Async", memory, 0, size, self.busy_stream())

    def copy(self, target: int, source: int, size: int) -> None:
        self.driver.call("cuMemcpyDtoDAsync_v2", target, source, size, self.busy_stream())
