"""The cache is never stale, and no state of it costs more than a recompile."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unspool
from unspool.backends.cpu import Cpu
from unspool.backends.protocol import Artifact
from unspool.dispatch import cache

SCRIPT = """
import sys
import numpy as np
import unspool
def helper(v):
    return {factor} * v * v
print(unspool.grad(lambda x: helper(x[0]))(np.array([3.0]))[0])
heavy = ("unspool.ad", "unspool.passes", "unspool.maths", "torch", "jax", "wgpu")
print(*(module for module in sys.modules if module.startswith(heavy)))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    seen, original = [], Cpu.compile
    monkeypatch.setattr(Cpu, "compile", lambda *call: seen.append(None) or original(*call))
    monkeypatch.setattr("unspool.dispatch.code._loaded", _Forgetful())
    return seen


class _Forgetful(dict):
    def __setitem__(self, key, value):
        pass


def triple(x):
    return 3.0 * x


def call():
    assert unspool.jit(triple)(2.0) == 6.0


def run(tmp_path, factor):
    (tmp_path / "script.py").write_text(SCRIPT.format(factor=factor))
    command = [sys.executable, tmp_path / "script.py"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()


def test_a_warm_start_loads_no_optimiser_and_an_edit_takes_effect(tmp_path):
    assert run(tmp_path, 1.0)[0] == "6.0"
    gradient, modules = run(tmp_path, 1.0)
    assert gradient == "6.0"
    assert not modules
    assert run(tmp_path, 2.0)[0] == "12.0"


def test_sizes_and_values_do_not_recompile(compilations):
    f = unspool.grad(lambda x, k, gain: gain * x[k])
    for n in range(20, 24):
        assert f(np.ones(n), n - 1, float(n))[-1] == n
    assert len(compilations) == 1


def test_a_column_that_is_broadcast_compiles_once_and_other_shapes_stay_right(compilations):
    def weighted(x, weight, row):
        return np.sum(weight * x * row)

    f, x = unspool.grad(weighted), np.ones((30, 20))
    for count, shape in ((1, (30, 1)), (1, (30, 1)), (2, (30, 20)), (2, (1, 1))):
        weight, row = np.random.default_rng(0).random(shape), np.arange(20.0)[None]
        np.testing.assert_allclose(f(x, weight, row), weight * x * row)
        assert len(compilations) == count


def test_a_norm_that_a_branch_discards_at_zero_compiles_once(compilations):
    def pushes(x):
        total = 0.0
        for p in unspool.parallel(len(x)):
            for q in range(len(x)):
                distance = np.sqrt(np.sum((x[p] - x[q]) ** 2))
                if q != p:
                    total += np.sin(np.exp(distance) * x[q, 0]) / np.tanh(distance)
        return total

    assert np.isfinite(unspool.grad(pushes)(np.random.default_rng(0).random((20, 3)))).all()
    assert len(compilations) == 1


def test_changed_globals_and_closures_take_effect(monkeypatch):
    gain = 2.0
    f = unspool.jit(lambda x: gain * triple(x))
    assert f(1.0) == 6.0
    gain = 5
    assert f(1.0) == 15.0
    monkeypatch.setitem(globals(), "triple", lambda x: x + 1)
    assert f(1.0) == 10.0


def test_moved_code_reports_its_new_line(tmp_path):
    for blank in (0, 3):
        path = tmp_path / "moved.py"
        path.write_text("\n" * blank + "def f(x):\n    return x[5]\n")
        names = {}
        exec(compile(path.read_text(), path, "exec"), names)
        with pytest.raises(IndexError, match=f"line {blank + 2}"):
            unspool.jit(names["f"])(np.ones(1))


@pytest.mark.parametrize(
    "changed", ["unspool.dispatch.cache.compiler_fingerprint", "unspool.backends.cpu.Cpu.identity"]
)
def test_another_version_or_processor_recompiles(changed, compilations, monkeypatch):
    call()
    call()
    assert len(compilations) == 1
    monkeypatch.setattr(changed, lambda *_: "another")
    call()
    assert len(compilations) == 2


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "corrupt": flip_a_bit,
}
if os.name == "posix":
    DAMAGE["writable by others"] = lambda path: path.chmod(0o666)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_costs_one_recompile(damage, folder, compilations):
    call()
    (entry,) = folder.iterdir()
    damage(entry)
    call()
    call()
    assert len(compilations) == 2


def test_an_entry_is_good_only_under_its_own_key(folder):
    cache.store("a" * 64, Artifact(b"code", {"n": 1}))
    assert cache.load("a" * 64) == Artifact(b"code", {"n": 1})
    (entry,) = folder.iterdir()
    entry.rename(folder / entry.name.replace("a", "b"))
    assert cache.load("b" * 64) is None


def test_a_folder_that_cannot_be_made_costs_only_the_caching(folder, compilations):
    folder.write_text("a file is in the way")
    call()
    call()
    assert len(compilations) == 2


def test_a_full_disk_leaves_nothing_behind(folder, compilations, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    call()
    assert not list(folder.iterdir())


def test_concurrent_writers_never_show_a_torn_entry():
    def write_and_read(n):
        cache.store("a" * 64, Artifact(bytes([n]) * 100_000, {"n": n}))
        seen = cache.load("a" * 64)
        if seen is None:  # Windows does not open a file while it is being replaced.
            return os.name == "nt"
        return seen.code == bytes([seen.manifest["n"]]) * 100_000

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(100)))


@pytest.mark.skipif(os.name != "posix", reason="a folder on Windows inherits its rights")
def test_the_cache_is_private(folder, compilations):
    call()
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 3500)
    for age, letter in enumerate("abc"):
        cache.store(letter * 64, Artifact(bytes(1000), {}))
        os.utime(folder / f"{letter * 64}.unspool", (age, age))
    cache.load("a" * 64)
    cache.store("d" * 64, Artifact(bytes(1000), {}))
    assert sorted(path.name[0] for path in folder.iterdir()) == ["a", "c", "d"]


def test_few_stores_scan_the_folder_and_it_stays_near_its_limit(folder, monkeypatch):
    scans, entries = [], cache.entries
    monkeypatch.setattr(cache, "LIMIT", 2**19)
    monkeypatch.setattr(cache, "entries", lambda: scans.append(None) or entries())
    for number in range(700):
        cache.store(f"{number:064x}", Artifact(bytes(1000), {}))
    assert len(scans) < 140
    assert sum(status.st_size for _, status in entries()) < 1.1 * cache.LIMIT


def test_the_command_reports_and_clears_only_its_own_files(folder):
    def command(*options):
        line = [sys.executable, "-m", "unspool", *options]
        return subprocess.run(line, check=True, capture_output=True, text=True).stdout

    cache.store("a" * 64, Artifact(b"", {}))
    (folder / "notes.txt").write_text("mine")
    heads = [line.split()[0] for line in command().splitlines() if not line.startswith(" ")]
    assert heads == ["unspool", "cpu:", "cuda:", "vulkan:", "metal:", "cache:"]
    assert f"{folder} (0 entries" in command("--clear-cache")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
