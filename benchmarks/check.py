"""What `trace check` takes as a run grows tenfold: `python -m benchmarks.check [FOLDER]`.

Each figure is of the whole command with its workers. The memory is the highest sum of their
resident sets, so a library that they share counts once for each. The runs are enlarge.py's, of
`gpt`; they take 3 GB, and are kept if a folder is named.
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.enlarge import enlarged

TRACE = [sys.executable, "-m", "ranktrace"]
DEMO = Path(__file__).parents[1] / "ranktrace" / "_cli" / "demo_script" / "train.py"
SIZES = [(8, 1000), (80, 1000), (8, 10_000)]
REPEATS = 5  # of the short commands, of which the quickest counts


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:6.2f} s {self.cpu_seconds:6.2f} s of CPU {self.megabytes:5.0f} MB"


def cost(*words, status=0, pause=0.05):
    began, used, peak = time.perf_counter(), cpu_seconds(), 0
    process = psutil.Popen([*TRACE, *map(str, words)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in tree))
        time.sleep(pause)
    if process.returncode != status:
        sys.exit(f"trace {words[0]} exited with {process.returncode}, and not with {status}")
    return Cost(time.perf_counter() - began, cpu_seconds() - used, peak / 1e6)


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def quickest(*words, status=0):
    return min(cost(*words, status=status, pause=0.005) for _ in range(REPEATS))


def report(label, figures):
    print(f"{label:<56}{figures}", flush=True)


def start_up(folder):
    report("trace --help", quickest("--help"))
    if not (demo := folder / "demo").exists():
        record = [*TRACE, "record", "-o", demo, "-n", "2", DEMO]
        subprocess.run(record, stdout=sys.stderr, check=True)
    report("trace check, the demo", quickest("check", demo, status=1))


def growth(folder, shrink):
    for ranks, steps in ((ranks, steps // shrink) for ranks, steps in SIZES):
        run = enlarged(folder, "gpt", ranks, steps)
        size = sum(file.stat().st_size for file in run.glob("*.h5")) / ranks / steps
        shape = f"{ranks} ranks x {steps:,} steps"
        report(f"trace check, {shape}", f"{cost('check', run)} ({size / 1e3:.1f} KB a step)")
    flipped = enlarged(folder, "gpt", ranks, steps, flip=(3, steps // 2))
    report(f"trace check, {shape}, apart from halfway", cost("check", flipped, status=1))
    report(f"trace show, {shape}", cost("show", run))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="keeps the runs for the next time")
    parser.add_argument("--shrink", type=int, default=1, help="divide the steps by this")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        start_up(args.folder or Path(scratch))
        growth(args.folder or Path(scratch), args.shrink)
