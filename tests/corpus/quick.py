"""Takes the measures of `make corpus` in less time.

Importing torch takes longer than most cases do. So the ranks are forked from one process and
record with `ranktrace.record()`, and the commands that read a run are called in this process.
Experiments run in a further forked job, and not in a replay.
"""

import shutil

from ranktrace._analyzer.report.json import finding_json
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import despite_gloo_exit_race, evidence
from tests.corpus.score import Trial
from tests.experimenting import results_of, run_with_experiments, verdict_of


class QuickTrial(Trial):
    def __init__(self, case, folder, fixtures):
        super().__init__(case, folder)
        self.fixtures = fixtures
        self.evidence = {}  # by the run's name

    def of_other_case(self, case, folder):
        return type(self)(case, folder, self.fixtures)

    def record(self, name, fixed=False):
        arguments = ["--fixed"] if fixed else []
        if self.case.name.startswith("seed_"):  # other tests need these recordings as well
            recording = self.fixtures("recorded_case")(self.case.name, *arguments)
            (self.folder / name).symlink_to(recording.run)
            return evidence(recording.stdout)
        if self.needs_a_launcher(fixed):
            return super().record(name, fixed)
        self.evidence[name] = self.run_forked(*arguments, record_into=name)
        return self.evidence[name]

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

    def findings(self, run, *options):
        if not self.verify or options:
            return super().findings(run, *options)
        folder = self.folder / f"{run}-experiments"
        words = [self.folder / "train.py", *(["--fixed"] if run == "fixed" else [])]
        forker, ranks = self.fixtures("forker"), self.case.facts["ranks"]
        done = run_with_experiments(forker, words, folder, ranks)
        assert done.returncode == 0, done.stderr
        assert evidence(done.stdout) == self.evidence[run], "the experiments changed the training"
        results = results_of(folder)
        for result in results:
            assert [each.traceback for each in result.outcomes.values() if each.traceback] == []
        return [
            finding_json(open_run(folder), each) for each in verdict_of(folder, results).findings
        ]

    def trace(self, *words):
        cli = self.fixtures("cli")
        self.fixtures("monkeypatch").chdir(self.folder)
        done = cli(*words)
        return done.status, done.out, done.err
