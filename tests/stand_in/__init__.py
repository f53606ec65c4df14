"""A stand-in for NVIDIA's driver, so that `device="cuda"` runs on a machine without a GPU.

    with stand_in.installed():
        unspool.jit(f, device="cuda")(x)

Everything of unspool runs as it would on a GPU, down to the calls into the driver. The LLVM module
behind the PTX rides along in comments, and is compiled for the host in the PTX's place.
`python -m stand_in SCRIPT [ARGUMENTS]`, with this folder's parent on the path, runs a script so.
"""

import contextlib
import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from stand_in import loader
from unspool.backends.gpu import cuda
from unspool.backends.gpu.cuda import driver, ptx

_FIELDS = (
    "launches atomics downloads uploads allocations bytes peak_bytes modules "
    "last_stream capacity capability fail_next"
)


class Facts(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS.split())


def missing():
    """What the stand-in needs and this machine lacks, or None."""
    ready = sys.platform == "linux" and shutil.which("cc")
    return None if ready else "Linux and a C compiler, for the stand-in for CUDA's driver"


@functools.cache
def library():
    sources = sorted(Path(__file__).parent.glob("*.c"))
    flags = ["-O1", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda_stand_in.so")
        subprocess.run(["cc", *flags, f"-Wl,-soname,{path.name}", "-o", path, *sources], check=True)
        built = ctypes.CDLL(str(path))
    loader.attach(built)
    return built


def facts():
    """The driver's counters, and settings that a test may change."""
    return Facts.in_dll(library(), "stand_in_facts")


def _forget_devices():
    driver.driver.cache_clear()
    cuda._backend.cache_clear()


@contextlib.contextmanager
def installed():
    assembly = ptx.assembly
    with (
        mock.patch.object(driver, "_LIBRARY", Path(library()._name).name),
        mock.patch.object(ptx, "assembly", lambda text: assembly(text) + loader.as_comments(text)),
    ):
        _forget_devices()
        try:
            yield facts()
        finally:
            _forget_devices()
