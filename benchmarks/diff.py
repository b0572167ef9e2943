"""What `trace diff` takes as a run grows tenfold: `python -m benchmarks.diff [FOLDER]`.

Time and memory are measured as in check.py. The runs are enlarge.py's, of `mlp` under DDP; they
take 5 GB, and are kept if a folder is named.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.check import TRACE, cost, report
from benchmarks.enlarge import enlarged

SIZES = [(16, 1000), (16, 10_000), (102, 1000), (1024, 1000)]


def require_the_planted_answer(run, rank, step):
    done = subprocess.run([*TRACE, "diff", run, "--format", "json"], stdout=subprocess.PIPE)
    first = json.loads(done.stdout)["first"]
    if (first["step"], first["blame"]) != (step, [rank]):
        sys.exit(f"rank {rank} was struck in step {step}, but the diff says {first}")


def measure(folder, shrink):
    for ranks, steps in ((ranks, steps // shrink) for ranks, steps in SIZES):
        rank, step, shape = ranks * 700 // 1024, steps * 3 // 5, f"{ranks:,} x {steps:,}"
        struck = enlarged(folder, "mlp", ranks, steps, flip=(rank, step))
        require_the_planted_answer(struck, rank, step)  # which also warms the page cache
        report(f"{shape}, one struck rank", cost("diff", struck, status=1))
    healthy = enlarged(folder, "mlp", ranks, steps)
    pair = ("diff", "rank3", f"rank{rank}", "--run")
    report(f"{shape}, healthy", cost("diff", healthy))
    report(f"{shape}, two equal ranks", cost(*pair, healthy))
    report(f"{shape}, two ranks that differ", cost(*pair, struck, status=1))
    report(f"{shape}, healthy run against struck run", cost("diff", healthy, struck, status=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="keeps the runs for the next time")
    parser.add_argument("--shrink", type=int, default=1, help="divide the steps by this")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(args.folder or Path(scratch), args.shrink)
