"""The processors whose code can run here, and running IR on them."""

from dataclasses import replace

from unspool.backends import sites
from unspool.backends.cpu import Cpu, target
from unspool.backends.cpu.executable import CpuExecutable
from unspool.backends.cpu.schedule import choices, costs
from unspool.ir.verifier import verify


def _runnable():
    host = target.host_target()
    yield f"{host.register_bits}-bit", host
    if host.has_mask_registers:
        host = target.describe(host.triple, "haswell", "+avx2,+fma")
        yield "256-bit", host
    if host.has_masked_memory:  # As on NEON.
        yield "128-bit", replace(host, register_bits=128, has_masked_memory=False)


PROCESSORS = dict(_runnable())


def compiled(function, processor=None, threads=3):
    verify(function)
    backend = Cpu(PROCESSORS[processor]) if processor else Cpu()
    return CpuExecutable(backend.compile(function), sites.referents(function), threads)


def overrate_work(monkeypatch):
    """Make small loops seem long, so that they get threads and every kind of private memory."""
    monkeypatch.setattr(costs.Estimator, "unit", _overrated)


def _overrated(estimator, unit=costs.Estimator.unit):
    work = unit(estimator)
    return replace(work, cycles=work.cycles + 100_000)


def prefer_plans(monkeypatch, cache, is_wanted):
    """Overrule the cost model where a vector plan `is_wanted`, and list those plans."""
    options, found = choices._options, []

    def wanted_if_possible(loop, nest):
        every = list(options(loop, nest))
        wanted = [option for option in every if option.vectors and is_wanted(option.vectors)]
        found.extend(option.vectors for option in wanted)
        return wanted[:1] or every

    monkeypatch.setattr(choices, "_options", wanted_if_possible)
    monkeypatch.setenv("UNSPOOL_CACHE_DIR", str(cache))
    return found
