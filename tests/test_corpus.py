"""Scores every case of the corpus, by the measures of `make corpus`, in less time.

Importing torch takes longer than most cases do. So the ranks are forked from one process and
record with `ranktrace.record()`, and the commands that read a run are called in this process.
"""

import shutil

import pytest

from tests.commands import despite_gloo_exit_race, evidence
from tests.corpus.cases import all_cases
from tests.corpus.score import Trial

pytestmark = pytest.mark.matrix


class QuickTrial(Trial):
    def __init__(self, case, folder, fixtures):
        super().__init__(case, folder)
        self.fixtures = fixtures

    def of_other_case(self, case, folder):
        return QuickTrial(case, folder, self.fixtures)

    def record(self, name, fixed=False):
        arguments = ["--fixed"] if fixed else []
        if self.case.name.startswith("seed_"):  # other tests need these recordings as well
            recording = self.fixtures("recorded_case")(self.case.name, *arguments)
            (self.folder / name).symlink_to(recording.run)
            return evidence(recording.stdout)
        if self.needs_a_launcher(fixed):
            return super().record(name, fixed)
        return self.run_forked(*arguments, record_into=name)

    def plain(self, fixed=False):
        if self.needs_a_launcher(fixed):
            return super().plain(fixed)
        return self.run_forked(*(["--fixed"] if fixed else []))

    def needs_a_launcher(self, fixed):
        """Only `trace record` sees a job fail from outside, or follows it into new processes."""
        return "spawns" in self.case.facts or ("ends" in self.case.facts and not fixed)

    def run_forked(self, *arguments, record_into=None):
        def start_job():
            if record_into:
                shutil.rmtree(self.folder / record_into, ignore_errors=True)
            script, ranks = self.folder / "train.py", self.case.facts["ranks"]
            return self.fixtures("forker").run(
                script, *arguments, cwd=self.folder, ranks=ranks, record_into=record_into
            )

        done = despite_gloo_exit_race(start_job)
        assert done.returncode == 0, done.stderr
        return evidence(done.stdout)

    def trace(self, *words):
        cli = self.fixtures("cli")
        self.fixtures("monkeypatch").chdir(self.folder)
        done = cli(*words)
        return done.status, done.out, done.err


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_measure_holds(case, tmp_path, request):
    trial = QuickTrial(case, tmp_path / case.name, request.getfixturevalue)
    trial.measure(replay=False)
    assert trial.measures == dict.fromkeys(case.measures(replay=False), True)
