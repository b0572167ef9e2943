"""Kills recorded jobs at seeded moments, and holds what is left against a job that was left alone.

    python -m tests.stress.kills [--kills 300] [--jobs 2] [--seed 0]

A seed fixes each kill's victim, phase and delay. Where it lands also depends on the machine, so
the table counts the phase that the job was found in. A kill that comes too late is tried again.
"""

import argparse
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.stress.aftermath import verify
from tests.stress.running import SNAPSHOT_EVERY, STEPS, Job

PHASES = ("start-up", "training", "snapshot", "exiting", "finishing")
_AIMS = (*PHASES, "training", "snapshot")
VICTIMS = ("rank0", "rank1", "launcher", "record", "everything")
_TRIES = 6
_REPLAY_EVERY = 30
_SNAPSHOT_SECONDS = 0.004


class Reference(NamedTuple):
    run: Path
    seconds: dict  # that each stretch of the job took


class Outcome(NamedTuple):
    victim: str
    phase: str  # in which the kill landed
    steps: int = 0  # that were compared, over both ranks
    failure: str = ""


def record_reference(folder):
    with Job(folder) as job:
        seconds = {
            "import": job.wait_until(job.has_ranks),
            "start-up": job.wait_until(job.steps),
            "training": job.wait_until(lambda: job.steps() == STEPS),
            "exiting": job.wait_until(job.is_being_finished, pause=0.002),
            "finishing": job.wait_until(job.is_finished, pause=0.002),
        }
        said = job.wait()
    assert job.is_finished(), said
    return Reference(job.run, seconds)


def kill_one(reference, folder, victim, phase, chance, with_replay=False):
    for attempt in range(_TRIES):
        with Job(folder / str(attempt)) as job:
            stretch = _approach(job, reference.seconds, victim, phase, chance)
            time.sleep(chance.uniform(0, stretch) / 2**attempt)
            has_hit, landed = job.kill(victim), job.phase()
            job.wait()
        if has_hit and landed in PHASES:
            return Outcome(victim, landed, verify(job, reference.run, with_replay))
    raise AssertionError(f"no kill of {victim} landed in {_TRIES} tries")


def _approach(job, seconds, victim, phase, chance):
    """Wait for the phase to begin, and return about how long it lasts."""
    if phase == "start-up" and victim in ("record", "everything") and chance.random() < 0.5:
        return seconds["import"] * chance.choice((0.2, 1))  # the folder is claimed early
    job.wait_until(job.has_ranks)
    if phase == "snapshot":
        step = SNAPSHOT_EVERY * chance.choice((1, 2))
        job.wait_until(lambda: job.steps() >= step - 1, pause=0.002)
        job.wait_until(job.is_writing_a_snapshot, pause=0.0005)
        return _SNAPSHOT_SECONDS
    if phase != "start-up":
        job.wait_until(job.steps)
    if phase in ("exiting", "finishing"):
        job.wait_until(lambda: job.steps() == STEPS, pause=0.002)
    if phase == "finishing":
        job.wait_until(job.is_being_finished, pause=0.002)
    return seconds[phase]


def _numbered_kill(reference, scratch, seed, number):
    chance = random.Random(f"{seed} {number}")
    phase, folder = _AIMS[number % len(_AIMS)], scratch / f"kill-{number}"
    victim = chance.choice(VICTIMS[-2:] if phase == "finishing" else VICTIMS)
    try:
        outcome = kill_one(reference, folder, victim, phase, chance, number % _REPLAY_EVERY == 1)
    except Exception:
        return Outcome(victim, phase, failure=f"{folder}\n{traceback.format_exc()}")
    shutil.rmtree(folder)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=2, help="kills at a time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    began, scratch = time.monotonic(), Path(tempfile.mkdtemp(prefix="ranktrace-kills-"))
    kill = partial(_numbered_kill, record_reference(scratch / "reference"), scratch, options.seed)
    outcomes = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for number, outcome in enumerate(pool.map(kill, range(options.kills))):
            outcomes.append(outcome)
            verdict = f"FAILED in {outcome.failure}" if outcome.failure else "ok"
            print(f"{number:4} {outcome.victim:10} {outcome.phase:9} {verdict}", flush=True)
    passed = [outcome for outcome in outcomes if not outcome.failure]
    counts = Counter(outcome[:2] for outcome in passed)
    print(f"\n{'':10}", *(f"{phase:>10}" for phase in PHASES))
    for victim in VICTIMS:
        print(f"{victim:10}", *(f"{counts[victim, phase]:10}" for phase in PHASES))
    print(f"{'all':10}", *(f"{sum(o.phase == phase for o in passed):10}" for phase in PHASES))
    print(
        f"\n{len(passed)} of {len(outcomes)} kills lost nothing, in {time.monotonic() - began:.0f} "
        f"s. {sum(outcome.steps for outcome in passed)} steps were compared with the reference."
    )
    if len(passed) == len(outcomes):
        shutil.rmtree(scratch)
    return int(len(passed) != len(outcomes))


if __name__ == "__main__":
    sys.exit(main())
