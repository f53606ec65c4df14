"""Run random programs through the compiler, and save those that fail.

python tests/fuzz/run.py --programs 1000 --devices interpreter,cpu,vulkan
python tests/fuzz/run.py fuzz-faults/17.py       # run a saved program again

A run fails if a program does, or if some pass or strategy has not fired after 300 on the CPU.
With UNSPOOL_VERIFY=1 the IR is verified after each pass as well, which takes longer.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS), str(TESTS / "corpus")]

from fuzz import oracle, programs, search  # noqa: E402

ENOUGH_TO_COVER = 300


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="saved programs to run instead")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="programs at a time")
    parser.add_argument("--devices", default="cpu", help="they take turns")
    parser.add_argument("--sizes", type=int, nargs=2, default=programs.SIZES, help="in statements")
    parser.add_argument("--faults", type=Path, default=Path("fuzz-faults"), help="where to save")
    parser.add_argument("--shrink", type=float, default=120, help="seconds for each fault")
    return parser.parse_args()


def explore(options, folder):
    found = search.Search(folder, search.Worker(), options.shrink, options.sizes)
    counts = found.counts
    devices = options.devices.split(",")

    def attempt(seed):
        start = time.monotonic()
        if fault := found.attempt(seed, search.random_trial(seed, devices[seed % len(devices)])):
            options.faults.mkdir(exist_ok=True)
            (options.faults / f"{seed}.py").write_text(fault.details)
            print(f"{options.faults / f'{seed}.py'}: {fault.kind}")
        tally = f"{counts['passed']} passed, {counts['failed']} failed"
        print(f"seed {seed} in {time.monotonic() - start:.1f} s: {tally}", flush=True)

    # Workers are daemons, which end with this process.
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            list(pool.map(attempt, range(options.seed, options.seed + options.programs)))
        except KeyboardInterrupt:
            print("interrupted")
            pool.shutdown(cancel_futures=True)
    for name, count in sorted(counts.items()):
        print(f"{count:8}  {name}")
    print("\nPrograms in which each pass and strategy fired")
    for name, count in sorted(found.fired.items()):
        print(f"{count:8}  {name}")
    idle = [name for name, count in found.fired.items() if not count]
    if idle:
        print(f"\nNever fired: {', '.join(idle)}")
    return bool(counts["failed"] or (idle and counts["on cpu"] >= ENOUGH_TO_COVER))


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Report the counts even then.
    with tempfile.TemporaryDirectory(prefix="unspool-fuzz-") as folder:
        os.environ.update(UNSPOOL_TRACEBACKS="1", UNSPOOL_CACHE_DIR=str(Path(folder, "cache")))
        for path in options.files:
            oracle.replay(path)
            print(f"{path} passes")
        return not options.files and explore(options, folder)


if __name__ == "__main__":
    sys.exit(main())
