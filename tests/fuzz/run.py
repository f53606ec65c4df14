"""Run random programs through the compiler, and save a shrunk program for each kind of fault.

python tests/fuzz/run.py --programs 10000 --devices interpreter,cpu,vulkan
python tests/fuzz/run.py fuzz-faults/17.py       # run a saved program again

With UNSPOOL_VERIFY=1 the IR is verified after each pass as well, which takes longer.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS), str(TESTS / "corpus")]

from fuzz import oracle, search  # noqa: E402


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="saved programs to run instead")
    parser.add_argument("--programs", type=int, default=10_000, help="how many distinct ones")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--devices", default="interpreter,cpu", help="they take turns, by batch")
    parser.add_argument("--sizes", type=int, nargs="+", default=search.SIZES, help="in statements")
    parser.add_argument("--faults", type=Path, default=Path("fuzz-faults"), help="where to save")
    parser.add_argument("--shrink", type=float, default=120, help="seconds for each fault")
    return parser.parse_args()


def explore(options, folder):
    worker = search.Worker()
    found = search.Search(folder, worker, options.shrink, options.sizes)
    counts = found.counts
    try:
        for seed, device in enumerate(itertools.cycle(options.devices.split(",")), options.seed):
            if kind := found.batch(seed, search.random_trial(seed, device)):
                options.faults.mkdir(exist_ok=True)
                (options.faults / f"{seed}.py").write_text(found.faults[kind])
                print(f"{options.faults / f'{seed}.py'}: {kind}")
            print(f"seed {seed}: {counts['passed']} passed, {counts['failed']} failed", flush=True)
            if counts["passed"] + counts["failed"] >= options.programs:
                break
    except KeyboardInterrupt:
        print("interrupted")
    finally:
        worker.stop()
    for name, count in sorted(counts.items()):
        print(f"{count:8}  {name}")
    return bool(counts["failed"])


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
