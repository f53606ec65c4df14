"""Runs a sample of the tests on Windows, on Arm, and with the oldest and newest dependencies.

It needs x86-64 Debian and micromamba. Windows runs under wine and Arm under qemu. Each platform
gets a Python from conda-forge and wheels from PyPI, which are kept for the next run.
Arguments after `--` go to pytest in place of the sample.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unspool-platforms")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED, EXTRAS = PROJECT["dependencies"], PROJECT["optional-dependencies"]
TORCH, *WITH_TORCH = sorted(EXTRAS["torch"], key=lambda each: not each.startswith("torch"))
MINUTES_ALLOWED = 20


def oldest(requirements):
    return [requirement.replace(">=", "==") for requirement in requirements]


def manylinux(machine):
    return [f"manylinux{version}_{machine}" for version in ("_2_28", "_2_27", "2014")]


@dataclass
class Platform:
    name: str
    python: str
    wheels: list[str]
    tests: list[str]
    conda: tuple[str, ...] = ()
    is_latest: bool = False  # pip would pass over releases that have left its own Python behind.

    debian = ()
    subdir = "linux-64"
    tags = tuple(manylinux("x86_64"))

    @property
    def folder(self):
        return HOME / self.name

    def install(self):
        conda = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--platform", self.subdir]
        conda += ["--override-channels", "--channel", "conda-forge"]
        conda += ["--prefix", self.folder / "conda", f"python={self.python}", *self.conda]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        pip += ["--no-compile", "--no-warn-conflicts", "--root-user-action=ignore"]
        pip += ["--only-binary=:all:", "--python-version", self.python]
        pip += ["--ignore-requires-python"] * self.is_latest
        pip += [f"--platform={tag}" for tag in self.tags]
        pip += ["--target", self.folder / "site", "pytest", "psutil", *self.wheels]
        stamp, recipe = self.folder / "installed", repr([conda, pip[1:]])
        if not stamp.exists() or stamp.read_text() != recipe:
            self.say(f"installing Python {self.python}, {', '.join([*self.wheels, *self.conda])}")
            shutil.rmtree(self.folder, ignore_errors=True)
            self.run(conda)
            self.run(pip)
            stamp.write_text(recipe)

    def run_python(self, *arguments):
        path = f"{self.folder / 'site'}:{ROOT / 'src'}"
        self.run([self.interpreter(), *arguments], PYTHONPATH=path)

    def interpreter(self):
        return self.folder / "conda/bin/python"

    def run(self, command, **variables):
        """Output goes through a pipe, since Python does not start under wine with a file."""
        command = ["timeout", "--foreground", f"{MINUTES_ALLOWED}m", *map(str, command)]
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            for line in process.stdout:
                self.say(line.rstrip())
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, shlex.join(command))

    def say(self, line):
        sys.stdout.write(f"[{self.name}] {line}\n")
        sys.stdout.flush()


class Arm(Platform):
    debian = ("qemu-user-static", "libc6-arm64-cross")
    subdir = "linux-aarch64"
    tags = tuple(manylinux("aarch64"))

    def interpreter(self):
        """A script that Python takes for itself, so that its subprocesses are emulated too."""
        python = shlex.quote(str(super().interpreter()))
        qemu = "qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
        script = self.folder / "conda/bin/emulated-python"
        script.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" {python} "$@"\n')
        script.chmod(0o755)
        return script


class Windows(Platform):
    debian = ("wine", "wine64")
    subdir = "win-64"
    tags = ("win_amd64",)

    def run_python(self, *arguments):
        self.run(
            ["/usr/lib/wine/wine64", self.folder / "conda/python.exe", *arguments],
            PYTHONPATH=f"Z:{self.folder / 'site'};Z:{ROOT / 'src'}",
            WINEPREFIX=str(self.folder / "wine"),
            WINEPATH=f"Z:{self.folder / 'conda/Library/bin'}",
            WINEDEBUG="-all",
            # NumPy needs Microsoft's C runtime, and `platform.machine()` aborts in wine's WMI.
            # The rest would open dialogues or download.
            WINEDLLOVERRIDES="ucrtbase=n,b;wbemprox,winedbg.exe,mscoree,mshtml,winemenubuilder.exe=",
        )


def corpus(*names):
    test = "tests/corpus/test_corpus.py::test_the_cpu_gives_right_first_and_second_derivatives"
    return [f"{test}[{name}]" for name in names]


LANES = "tests/cpu/test_lanes.py"
EVERYWHERE = [
    "tests/project/test_package.py::test_the_first_example_agrees_with_python",
    "tests/cpu/test_runtime.py",
    "tests/cpu/test_routines.py",
    "tests/cpu/test_compiler.py::test_kernels_compiled_on_several_threads_are_linked_together",
    f"{LANES}::test_a_huge_program_gives_the_same_bits_with_calls_and_without_optimising",
    *corpus("runtime_start_in_every_thread", "scatter_with_colliding_indices"),
]
PRIMITIVES = f"{LANES}::test_each_primitive_is_right_at_the_edges_of_its_type"
CUDA = "tests/gpu/test_cuda_programs.py::test_cuda_gives_right_first_and_second_derivatives"
JAX = "tests/bridges/test_jax.py::test_subnormal_numbers_are_not_flushed"

PLATFORMS = [  # The slowest starts first.
    Arm(
        "arm", "3.12", REQUIRED, [*EVERYWHERE, PRIMITIVES, *corpus("ufunc_exponentials_and_roots")]
    ),
    Windows(
        "windows",
        "3.13",
        # pip reads markers for the machine that it runs on, and misses that pytest needs colorama.
        [*REQUIRED, "colorama"],
        [
            *EVERYWHERE,
            "tests/api/test_cache.py",
            "tests/api/test_pickling.py::test_workers_can_take_a_decorated_function_and_its_derivatives",
            *corpus("math_special_functions", "batch_of_solves_and_a_cholesky_factor"),
        ],
    ),
    Platform(
        "oldest",
        "3.11",
        [*oldest(REQUIRED + EXTRAS["jax"] + WITH_TORCH), "numba<0.63"],
        [
            *EVERYWHERE,
            PRIMITIVES,
            JAX,
            "tests/bridges/test_torch.py",
            "tests/bridges/test_torch_tools.py",
            f"{CUDA}[time_steps_rotate_three_buffers]",
            f"{CUDA}[scatter_with_colliding_indices]",
            "tests/frontend/test_numba_code.py",
        ],
        # PyPI's PyTorch for Linux brings gigabytes of CUDA with it.
        conda=(f"py{oldest([TORCH])[0]}=cpu_generic*",),
    ),
    Platform(
        "newest",
        "3.14",
        REQUIRED + EXTRAS["jax"],
        [
            *EVERYWHERE,
            JAX,
            "tests/bridges/test_jax.py::test_both_modes_to_second_order",
            "tests/frontend/test_source.py",
            "tests/frontend/test_captures.py",
        ],
        is_latest=True,
    ),
]


def install_from_debian(packages):
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *packages]
    found = subprocess.run(query, capture_output=True, text=True).stdout.split()
    if packages and found != ["installed"] * len(packages):
        root = ["sudo"] if os.geteuid() else []
        apt = [*root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--yes"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--no-install-recommends", *packages], check=True)


def passes(platform, tests):
    try:
        platform.run_python("-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *tests)
    except subprocess.CalledProcessError:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = {platform.name: platform for platform in PLATFORMS}
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    names, tests = parser.parse_args(sys.argv[1:cut]).names or list(known), sys.argv[cut + 1 :]
    if unknown := set(names) - set(known):
        parser.error(f"there is no platform {min(unknown)}")
    if not (shutil.which("micromamba") and shutil.which("dpkg-query")):
        parser.error("this needs Debian, and micromamba on the path")

    chosen = [known[name] for name in names]
    install_from_debian([package for platform in chosen for package in platform.debian])
    for platform in chosen:
        platform.install()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(lambda each: passes(each, tests or each.tests), chosen))
    for platform, passed in zip(chosen, outcomes, strict=True):
        platform.say("passed" if passed else "FAILED")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
