"""A device that is missing, lesser or faulty gets an error with a way out."""

import re
import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.shaders import vulkan, vulkan_means, wgpu_device

import unspool
from unspool import parallel
from unspool.backends.gpu import shader
from unspool.backends.gpu.device import DeviceError
from unspool.backends.gpu.shader.dialects import WGSL


def total(x):
    result = 0.0
    for i in parallel(len(x)):
        result += x[i] * x[i]
    return result


def python(source, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_without_wgpu_the_error_says_what_to_install(tmp_path):
    source = """
        import sys
        import unspool

        assert "wgpu" not in sys.modules
        sys.modules["wgpu"] = None
        try:
            unspool.to_device([1.0], "vulkan")
        except RuntimeError as error:
            print(error)
    """
    assert "pip install wgpu" in python(source, tmp_path)


@pytest.mark.skipif(sys.platform == "darwin", reason="this machine has Metal")
def test_a_missing_device_is_never_replaced_by_the_cpu():
    vulkan()
    with Refusal(RuntimeError, "Metal", hint="device='vulkan'"):
        unspool.jit(total, device="metal")(np.ones(3, np.float32))


def test_a_software_driver_is_not_passed_off_as_a_gpu():
    if vulkan().is_software and sys.platform != "darwin":
        with pytest.warns(RuntimeWarning, match=f"device='gpu'.*{re.escape(vulkan().description)}"):
            assert shader.backend("gpu") is shader.backend("vulkan")


def test_a_device_without_float64_refuses_it_and_runs_float32(monkeypatch):
    vulkan_means(monkeypatch, "bare")
    compiled = unspool.jit(total, device="vulkan")
    with pytest.raises(RuntimeError, match=r"(?s)float64.*test_device.py.*hint"):
        compiled(np.ones(3))
    assert compiled(np.ones(3, np.float32)) == 3


def test_an_array_beyond_the_devices_limit_is_refused(monkeypatch):
    vulkan_means(monkeypatch, "wgsl", limits=replace(vulkan().limits, buffer_bytes=1 << 16))
    with Refusal(MemoryError, "131,072", "65,536", hint='device="cpu"'):
        unspool.jit(total, device="vulkan")(np.ones(1 << 15, np.float32))


def measured_with(monkeypatch, **instructions):
    """The abilities of a device whose instructions are wrong in the given ways."""
    device = wgpu_device()
    from unspool.backends.gpu.shader.probe import measure

    for name, template in instructions.items():
        monkeypatch.setitem(WGSL.instructions, name, template)
    return measure(device)


def test_a_driver_that_cuts_loops_short_is_refused(monkeypatch):
    with Refusal(DeviceError, hint="VK_ICD_FILENAMES"):
        measured_with(monkeypatch, **{"less i64": "{0} < min({1}, 65535li)"})


def test_a_split_fma_is_noticed(monkeypatch):
    assert not measured_with(monkeypatch, fma="{0} * {1} + {2}").fused_multiply_add


def test_a_rough_division_is_noticed_and_refined(monkeypatch):
    def quotients(a, b):
        return a / b

    found = measured_with(monkeypatch, **{"divide f32": "{0} * exact_f32(1.0f / {1})"})
    assert not found.rounded_division
    vulkan_means(monkeypatch, "wgsl", abilities=found)
    b = np.arange(1, 1000, dtype=np.float32)
    assert (unspool.jit(quotients, device="vulkan")(7 * b, b) == 7).all()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_gets_an_error_and_can_exit(tmp_path):
    vulkan()
    source = """
        import os
        import sys
        import numpy as np
        import unspool

        x = unspool.to_device(np.ones(3), "vulkan")
        if os.fork() == 0:
            try:
                np.asarray(x)
            except RuntimeError as error:
                print(error)
            sys.exit()
        assert os.wait()[1] == 0
        print(np.asarray(x))
    """
    output = python(source, tmp_path)
    assert "spawn" in output and "[1. 1. 1.]" in output
