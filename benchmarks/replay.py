"""How much sooner a replay reaches the last step than the run did: `python -m benchmarks.replay`.

Both are whole commands as a user types them, with default options, timed by the wall clock.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from analyzer.opening import open_run

TRACE = [sys.executable, "-m", "trace_cli"]
WORKLOAD = Path(__file__).with_name("workload.py")


def measure(run: Path, kind: str, steps: int) -> dict[str, object]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if not run.exists():
        words = ["record", "-o", str(run), str(WORKLOAD), kind, f"--steps={steps}"]
        subprocess.run([*TRACE, *words], env=environment, check=True, stdout=subprocess.DEVNULL)
    recorded = open_run(run)
    last = recorded.ranks[0].steps[steps - 1].last
    assert last is not None
    training = last.start_ns / 1e9 - recorded.launches[0].started

    began = time.monotonic()
    words = ["replay", str(run), f"--step={steps - 1}", "--format=json"]
    answer = json.loads(subprocess.run([*TRACE, *words], capture_output=True).stdout)
    replaying = time.monotonic() - began
    return {
        **{key: answer[key] for key in ("exact", "method", "from_step")},
        "run_seconds": round(training, 1),
        "replay_seconds": round(replaying, 1),
        "times_faster": round(training / replaying, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", default="gpt", choices=["mlp", "cnn", "gpt", "gpt124m"])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--keep", type=Path, help="a folder for the recording, used again if there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(args.keep or Path(scratch, "run"), args.kind, args.steps)))


if __name__ == "__main__":
    main()
