"""Fuzzes the reader: `python -m tests.stress.traces --cases 3000`.

Each case spoils one file of a run and gives it to one command. An accident must be reported or
change nothing. A crafted file may say anything, but the command must end in order.
"""

import argparse
import contextlib
import io
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest import mock

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._cli.main import main
from tests.commands import ROOT
from tests.fabricate import fabricate, healthy, unfinished
from tests.stress.spoiling import ACCIDENTS, CRAFTS

COMMANDS = [
    ("check",),
    ("check", "--format", "json"),
    ("diff",),
    ("show",),
    ("show", "--step", "1"),
    ("report",),
    ("export",),
]


class Answer(NamedTuple):
    status: int
    out: str
    err: str


def _committing_each_step(rank):
    rank.wrap()
    for number in range(12):
        rank.writer.commit()
        rank.step(number)


class Fuzzer:
    def __init__(self, folder):
        self._folder, self._whole = folder, {}
        fabricate(folder / "segments", _committing_each_step, 2)
        self._runs = {
            "healthy": fabricate(folder / "healthy", healthy, 2).path,
            "segments": unfinished(folder / "segments"),
            "sample": ROOT / "traces/sample-v1",
        }

    def case(self, seed):
        """How it ended, in a word or two. An AssertionError if that was wrong."""
        random = Random(seed)
        name, command = random.choice(list(self._runs)), random.choice(COMMANDS)
        spoil = random.choice(ACCIDENTS if name == "segments" else ACCIDENTS + CRAFTS)
        if (name, command) not in self._whole:
            self._whole[name, command] = self._answer(name, command, lambda run: None)
        whole = self._whole[name, command]

        def spoil_one(run):
            spoil(random.choice(sorted([*run.glob("*.h5"), *run.glob("live/*/*/*.h5")])), random)

        answer = self._answer(name, command, spoil_one)
        story = f"seed {seed}: {spoil.__name__} of {name}, trace {' '.join(command)}: "
        story += f"status {answer.status}, {answer.out[:500]!r}, {answer.err!r}"
        assert answer.status in (0, 1, 2), story
        assert sum(line.startswith("trace: ") for line in answer.err.splitlines()) == (
            answer.status == 2
        ), story
        is_unforeseen = "PYTHONDEVMODE" in answer.err
        if name == "segments" and answer != whole and not answer.err:
            # Nothing tells the loss of its last commits from a kill before them.
            assert (answer.status, open_run(self._folder / "work/run").status) == (0, "killed"), (
                story
            )
            return "seems killed earlier"
        if spoil in ACCIDENTS and answer != whole:
            assert not is_unforeseen, story
            assert answer.err, story
            if command[0] in ("check", "diff"):
                assert answer.status in ((1, 2) if whole.status else (2,)), story
        if is_unforeseen:
            return "refused without a cause"
        if "libhdf5" in answer.err:
            return "libhdf5 crashed or hung"
        return "unchanged" if answer == whole else "reported" if answer.err else "another answer"

    def _answer(self, name, command, spoil):
        shutil.rmtree(work := self._folder / "work", ignore_errors=True)
        spoil(shutil.copytree(self._runs[name], work / "run"))
        out, err = io.StringIO(), io.StringIO()
        with (
            contextlib.chdir(work),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            mock.patch("sys.argv", ["trace", command[0], "run", *command[1:]]),
        ):
            try:
                main()
            except SystemExit as ending:
                return Answer(ending.code or 0, out.getvalue(), err.getvalue())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    args = parser.parse_args()
    endings, longest = Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        fuzzer = Fuzzer(Path(scratch))
        for seed in range(args.seed, args.seed + args.cases):
            began = time.process_time()
            try:
                endings[fuzzer.case(seed)] += 1
            except AssertionError as error:
                endings["WRONG"] += 1
                print(error, flush=True)
            longest = max(longest, time.process_time() - began)
    print(f"{dict(endings.most_common())}; the longest took {longest:.1f} s of CPU time")
    sys.exit(bool(endings["WRONG"]))
