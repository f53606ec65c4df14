"""What on_gpu.py runs, each in a process of its own.

A check returns nothing. A race gives a function of no arguments, which gives a value and gradients.
"""

import dataclasses
import functools
import importlib
import math
import warnings
from types import SimpleNamespace

import numpy as np
from workloads import WORKLOADS

import unspool
from unspool import parallel

SMALL = 1 / 64


def placed(value, device):
    if dataclasses.is_dataclass(value):
        return type(value)(*(placed(field, device) for field in vars(value).values()))
    return unspool.to_device(value, device) if isinstance(value, np.ndarray) else value


def numbers(value):
    """All the floats of any tool's result, on the host."""
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, tuple | list):
        return np.concatenate([np.zeros(0), *map(numbers, value)])
    if hasattr(value, "numpy"):
        value = (value.cpu() if hasattr(value, "cpu") else value).numpy()
    return np.zeros(0) if value is None else np.asarray(value).astype(float).ravel()


def error(got, wanted, same_layout=True):
    """The larger relative error of the value, which comes first, and of the gradients.

    Of gradients that may be laid out differently, only the norms are compared.
    """
    norm = np.linalg.norm
    if same_layout and got.shape != wanted.shape:
        return np.inf
    gap = norm(got[1:] - wanted[1:]) if same_layout else abs(norm(got[1:]) - norm(wanted[1:]))
    return np.max([abs(got[0] / wanted[0] - 1), gap / norm(wanted[1:])])


def ours(workload, arguments):
    compiled = unspool.value_and_grad(workload.function, wrt=workload.wrt)
    return lambda: compiled(*arguments)


def _select_device(tool, options):
    """Have a rival use the GPU, and give what waits for it. On the simulator it uses the CPU."""
    if tool == "warp":
        warp = importlib.import_module("peers.with_warp").wp
        warp.set_device(options.rivals_on)
        return warp.synchronize
    library = importlib.import_module(tool)
    if tool == "torch":
        library.set_default_device(options.rivals_on)
    else:
        library.config.update("jax_default_device", library.devices(options.rivals_on)[0])
        library.config.update("jax_default_matmul_precision", "highest")
    return lambda: None


def _waited(step, wait):
    def run():
        result = step()
        wait()
        return result

    return run


def kernel(name, tool, options):
    """The arrays are on the device already, and the gradients stay there."""
    workload = WORKLOADS[name]
    arguments = workload.inputs(np.random.default_rng(0), SMALL if options.small else 1)
    if tool == "cpu":
        return ours(workload, arguments)
    if tool == "unspool":
        return ours(workload, [placed(argument, options.device) for argument in arguments])
    wait = _select_device(tool, options)
    write = getattr(importlib.import_module(f"peers.with_{tool}"), name, None)
    return write and _waited(write(*arguments), wait)


def application(name, tool, options):
    """Arguments start on the host, and results end there."""
    app = importlib.import_module(f"apps.{name}")
    arguments = app.inputs(np.random.default_rng(0), options.small)
    if tool in ("cpu", "unspool"):
        device = "cpu" if tool == "cpu" else options.device
        run = unspool.value_and_grad(app.loss, wrt=app.WRT, device=device)
    else:
        _select_device(tool, options)
        rival = importlib.import_module(f"peers.apps.{name}_{tool}")
        run = functools.partial(rival.run, gradient=True)
    return lambda: numbers(run(*arguments))


def corpus_program(file, name, options):
    """To second order, against CPython."""
    import check
    import corpus

    warnings.simplefilter("ignore", RuntimeWarning)
    (case,) = (case for case in corpus.load_file(file) if case.name == name)
    check.check(case, SimpleNamespace(seed=0, device=options.device, memory=None, order=2))


def _energy(m):
    return np.sum(m * m)


def _add_column(target, source):
    for i in parallel(len(target)):
        target[i] += source[i]


def _sines(x, gain):
    out = np.empty_like(x)
    for i in parallel(len(x)):
        out[i] = math.sin(gain * x[i])
    return out


def _shares_arrays(library, stream):
    """Strided arrays are read and written in place, after the work on the library's stream."""
    with stream:
        m = library.from_dlpack(unspool.to_device(np.ones((3000, 2000)), "cuda")).T + 1
        unspool.jit(_add_column)(m[:, 0], m[:, 1])
        total = float(library.from_dlpack(unspool.grad(_energy)(m)).sum())
    assert total == 2 * (2 * 3000 + 2) * 2000, total


def torch_arrays(options):
    import torch

    _shares_arrays(torch, torch.cuda.stream(torch.cuda.Stream()))


def cupy_arrays(options):
    import cupy

    _shares_arrays(cupy, cupy.cuda.Stream())


def torch_autograd(options):
    import torch

    import unspool.torch

    sines = unspool.torch.function(_sines)
    x = torch.linspace(0, 1, 5, dtype=torch.float64, device=options.rivals_on, requires_grad=True)
    assert sines(x, 2.0).device == x.device
    assert torch.autograd.gradcheck(lambda x: sines(x, 2.0), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: sines(x, 2.0), x)
    assert not torch.autograd.grad(sines(x, 2.0).sgn().sum(), x)[0].any()  # A zero with no memory.


def torch_graphs(options):
    """PyTorch records a CUDA graph on the second call, and replays it from the third."""
    import torch

    import unspool.torch

    sines = unspool.torch.function(_sines)
    step = torch.compile(lambda x: sines(x + 1, 2.0).sum(), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.rand(1000, device="cuda", requires_grad=True)
        step(x).backward()
        torch.testing.assert_close(x.grad, 2 * torch.cos(2 * (x.detach() + 1)), atol=1e-4, rtol=0)


def jax_transformations(options):
    import jax

    import unspool.jax

    _select_device("jax", options)
    sines, x = unspool.jax.function(_sines), jax.numpy.linspace(0, 1, 4000).reshape(4, -1)
    slopes = jax.jit(jax.vmap(jax.grad(lambda row: sines(row + 1, 2.0).sum())))(x)
    assert slopes.devices() == sines(x[0], 2.0).devices() == x.devices()
    np.testing.assert_allclose(slopes, 2 * np.cos(2 * (np.asarray(x) + 1)), atol=1e-4)


BRIDGES = ("torch_autograd", "jax_transformations")
BRIDGES_ONLY_ON_HARDWARE = ("torch_arrays", "torch_graphs", "cupy_arrays")


def bridge(name, options):
    globals()[name](options)
