"""How much sooner a replay reaches the last step than the run did: `python -m benchmarks.replay`.

Both are whole commands as a user types them, with default options and one thread. On a busy
machine their CPU times are the better guide.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOAD = Path(__file__).with_name("workload.py")


def timed(*words: object) -> tuple[bytes, float, float]:
    """The output of `trace WORDS`, and its seconds by the clock and on the CPU."""
    command = [sys.executable, "-m", "ranktrace", *map(str, words)]
    clock, cpu = time.monotonic(), cpu_seconds()
    done = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.PIPE
    )
    return done.stdout, time.monotonic() - clock, cpu_seconds() - cpu


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(run: Path, kind: str, steps: int) -> None:
    _, *training = timed("record", "-o", run, WORKLOAD, kind, f"--steps={steps}")
    output, *replaying = timed("replay", run, f"--step={steps - 1}", "--format=json")
    answer = json.loads(output)
    print(f"{answer['match']}, by {answer['method']} from step {answer['from_step']}")
    for name, slow, fast in zip(("clock", "CPU"), training, replaying, strict=True):
        print(f"{name}: run {slow:.0f} s, replay {fast:.1f} s, {slow / fast:.1f} times faster")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", default="gpt", choices=["mlp", "cnn", "gpt", "gpt124m"])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("-o", "--output", type=Path, help="keep the recording there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(args.output or Path(scratch, "run"), args.kind, args.steps)


if __name__ == "__main__":
    main()
