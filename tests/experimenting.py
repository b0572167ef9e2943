"""Runs experiments on a step of a program's first run, which is much quicker than a replay.

    python -m tests.experimenting [-n RANKS] [--step N] [--only NAME,...] SCRIPT [ARGS...]

Whatever tests the command `trace verify` itself, or that its replay stays exact, must not use this.
"""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec

import ranktrace
from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.check.experiments import all_experiments
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.verify.experiment import ExperimentOutcome
from ranktrace._replay.verify.findings import ExperimentResult, as_rule
from ranktrace._replay.verify.save_step import steps_of_saves

DEFAULT_STEP = 3


@contextlib.contextmanager
def experimenting(folder, step=DEFAULT_STEP, only=None, eager=False):
    """Record the block into `folder`, and run experiments on one of its steps.

    A program that compiles is to be run once more with `eager`, as `trace verify` replays it.
    """
    import torch

    from ranktrace._replay.verify.runner import ExperimentRunner
    from ranktrace._tracer.runtime.attach import the_recorder
    from ranktrace._tracer.torch_private.dynamo import has_compiled

    chosen = [each for each in all_experiments() if not only or each.name in only]
    names = [each.name for each in chosen if not eager or each.subject == "backward"]
    output = Path(f"{folder}-eager" if eager else folder).absolute()
    recorder = the_recorder()
    runner = ExperimentRunner(recorder, names)
    has_begun = is_closed = False

    def follow_steps():
        nonlocal has_begun
        if not has_begun and recorder.step >= step:
            has_begun = True
            if eager:
                torch.compiler.set_stance("force_eager")
            runner.begin()
        elif recorder.step > step:
            close()

    def close():
        nonlocal is_closed
        if has_begun and not is_closed:
            is_closed = True
            report = {"step": step, "compiled": has_compiled(), **vars(runner.close())}
            path = Path(f"{output}.rank{os.environ.get('RANK', 0)}.json")
            path.write_text(json.dumps(report, default=vars))

    recorder.hooks.before_training.append(follow_steps)
    recorder.hooks.on_step_end.append(follow_steps)
    recorder.hooks.on_exit.insert(0, close)
    with ranktrace.record(output):
        yield


def has_compiled_code(folder):
    """Whether the program that ran under `experimenting(folder)` must run again with `eager`."""
    return any(report["compiled"] for report in _reports(Path(folder)).values())


def results_of(folder):
    """Return the `ExperimentResult`s of a program that has run under `experimenting(folder)`."""
    first = _reports(Path(folder))
    by_subject = {
        "backward": _reports(Path(f"{folder}-eager")),
        "saved": _reports(Path(f"{folder}-saved")),
    }
    assert first, "the program did not reach the step"
    results = []
    for experiment in all_experiments():
        reports = by_subject.get(experiment.subject) or first
        outcomes, libraries = {}, set()
        for rank, report in reports.items():
            libraries.update(report["library_files"])
            if outcome := report["outcomes"].get(experiment.name):
                outcomes[rank] = msgspec.convert(outcome, ExperimentOutcome)
        if outcomes:
            step = reports[min(reports)]["step"]
            results.append(ExperimentResult(experiment, step, outcomes, frozenset(libraries)))
    return results


def verdict_of(folder, results):
    """Return the `CheckResult` of the rules and the experiments together."""
    run = open_run(folder)
    return check(run, CheckConfig(own_rules=[as_rule(each, run) for each in results]))


def _reports(folder):
    paths = sorted(folder.parent.glob(f"{folder.name}.rank*.json"))
    return {int(p.suffixes[-2].removeprefix(".rank")): json.loads(p.read_text()) for p in paths}


def main():
    from tests.forking import Forker

    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("-n", type=int, default=1)
    parser.add_argument("--step", type=int, default=DEFAULT_STEP)
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Forker()) as forker:
        words = [args.script.absolute(), *args.arguments]
        options = {"step": args.step, "only": args.only}
        done = run_with_experiments(forker, words, Path(scratch, "run"), args.n, **options)
        sys.stderr.write(done.stdout + done.stderr)
        results = results_of(Path(scratch, "run"))
        for result in results:
            _print_result(result)
        for finding in verdict_of(Path(scratch, "run"), results).findings:
            print(f"{finding.severity} {finding.rule} ({finding.category}): {finding.message}")
            for (file, line, _), label in finding.sites:
                print(f"    {file}:{line} {label}")


def run_with_experiments(forker, words, folder, ranks, step=DEFAULT_STEP, only=None):
    """Run a script in forked processes as often as `trace verify` would replay it."""

    def run(output, **options):
        # A script that found the files of its last run might resume from them.
        cwd = tempfile.mkdtemp(dir=folder.parent)
        start = {"cwd": cwd, "ranks": ranks, "record_into": str(output)}
        return forker.run(*words, **start, experiments={"step": step, "only": only} | options)

    done = run(folder)
    if done.returncode == 0 and has_compiled_code(folder):
        done = run(folder, eager=True)
    chosen = [each for each in all_experiments() if not only or each.name in only]
    on_saves = [each.name for each in chosen if each.subject == "saved"]
    if not on_saves or done.returncode:
        return done
    for save_step in steps_of_saves(open_run(folder)):
        shutil.rmtree(f"{folder}-saved", ignore_errors=True)
        done = run(f"{folder}-saved", step=save_step, only=on_saves)
        if not all(each.skip_reason for each in results_of(f"{folder}-saved")):
            break
    return done


def _print_result(result):
    seconds = max(outcome.seconds for outcome in result.outcomes.values())
    state = f"skipped, as {result.skip_reason}" if result.skip_reason else "ran"
    print(f"{result.experiment.name} ({seconds:.2f} s): {state}", *result.notes, sep="\n    ")
    for outcome in result.outcomes.values():
        print(outcome.traceback, end="")


if __name__ == "__main__":
    main()
