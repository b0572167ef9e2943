"""`ranktrace.open_run`, `check` and `diff`."""

import json
import re
import sys

import numpy as np
import pandas as pd
import pytest

import ranktrace
from tests.commands import ROOT, run
from tests.fabricate import bypassed, fabricate, healthy

SAMPLE = ROOT / "traces/sample-v1"
OWN_RULE = '''
from ranktrace.rules import Category, Fault, Severity, rule

@rule(category=Category.UPDATE, severity=Severity.WARNING, name="always")
def always(run):
    """Finds a fault in every run."""
    yield Fault(step=0, ranks=[0], message="Here.", remedy="None.")
'''


def test_tables_can_be_narrowed(tmp_path):
    opened = ranktrace.open_run(fabricate(tmp_path, bypassed, 2).path)
    assert (opened.ranks, opened.step_count, opened.status) == ([0, 1], 4, "complete")
    events = opened.events(rank=np.int64(1), step=range(2, 4))
    assert list(events.kind) == ["forward", "backward", "optimizer_step"] * 2
    assert (set(events["rank"]), events.line.dtype) == ({1}, pd.Int64Dtype())
    gradients = opened.fingerprints("first.*", role="gradient", step=1)
    assert (list(gradients.name), gradients.hash.nunique()) == (["first.weight"] * 2, 2)
    assert opened.fingerprints("nothing").empty
    assert list(opened.findings().rule) == ["ddp-wrapper-bypassed"]
    assert opened.arrow("steps", step=range(3, 10**12)).column("step").to_pylist() == [3, 4] * 2


def test_check_and_diff_answer_as_the_commands_do(cli):
    verdict = ranktrace.check(SAMPLE)
    assert not verdict
    assert f"{verdict}\n" == cli("check", SAMPLE).out
    assert verdict.findings[0].locations[0] == ("train.py", 23)
    comparison = ranktrace.diff(0, 1, run=ranktrace.open_run(SAMPLE))
    first = json.loads(cli("diff", "0", "1", "--run", SAMPLE, "--format", "json").out)["first"]
    assert (comparison.equal, comparison.first.distance) == (False, first["distance"])
    assert ranktrace.diff(f"{SAMPLE}/rank0", SAMPLE / "rank1") == comparison
    assert ranktrace.diff(SAMPLE, ranktrace.open_run(SAMPLE)).first is None
    assert ranktrace.diff(SAMPLE).first == ranktrace.diff(run=SAMPLE).first == comparison.first
    with pytest.raises(TypeError, match="use its `equal`"):
        bool(comparison)


def test_whole_tensors_have_their_fingerprints_norms():
    opened = ranktrace.open_run(SAMPLE)
    for step in (1, 16):  # kept, and in a snapshot
        weight = opened.tensor("0.weight", step=step, rank=1)
        (norm,) = opened.fingerprints("0.weight", role="weight", step=step, rank=1).norm
        assert (weight.shape, np.linalg.norm(weight)) == ((32, 4), pytest.approx(norm))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda run: ranktrace.open_run("nowhere"), "nowhere does not exist"),
        (lambda run: run.events(rank=2), "has no rank 2"),
        (lambda run: run.events(step=99), "has no step 99"),
        (lambda run: run.events(step=[]), "no step is chosen"),
        (lambda run: run.arrow("event"), "there is no table 'event'"),
        (lambda run: run.arrow("events", name="x"), "only the fingerprints have a name"),
        (lambda run: run.tensor("0.weight", step=3), "was kept in steps 1, 16, and not in 3"),
        (lambda run: run.tensor("0.wieght", step=1), "did you mean 0.weight?"),
        (lambda run: run.tensor("0.weight", step=16, role="gradient"), "but as weight"),
        (lambda run: run.tensor("0.weight", step=16, index=1), "was kept 1 time in step 16"),
    ],
)
def test_mistakes(mistake, cause):
    with pytest.raises(ranktrace.TraceError, match=re.escape(cause)):
        mistake(ranktrace.open_run(SAMPLE))


def test_without_kept_tensors_it_says_how_to_keep_them(tmp_path):
    with pytest.raises(ranktrace.TraceError, match="record with --keep"):
        ranktrace.open_run(fabricate(tmp_path, healthy).path).tensor("first.weight", step=0)


@pytest.mark.parametrize("when", ["before", "after"])
def test_it_needs_no_torch_and_leaves_the_users_modules_alone(tmp_path, when):
    for name in ("tracer", "analyzer", "replay"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'the user'")
    (tmp_path / "torch.py").write_text("raise ImportError('there is no torch')")
    (tmp_path / "own.py").write_text(OWN_RULE)
    theirs = "import analyzer, replay, tracer"
    program = f"""
{theirs if when == "before" else ""}
import ranktrace
run = ranktrace.open_run({str(SAMPLE)!r})
print(len(run.steps()), run.tensor("0.bias", step=1).shape, ranktrace.diff(0, 1, run=run).equal)
print([finding.rule for finding in ranktrace.check(run, rules="own.py").findings])
try:
    ranktrace.replay(run, step=99)
except ranktrace.TraceError:
    {theirs}
    print(analyzer.OWNER, replay.OWNER, tracer.OWNER)
"""
    done = run(sys.executable, "-c", program, cwd=tmp_path)
    assert done.stdout.splitlines() == [
        "50 (32,) False",
        "['ddp-wrapper-bypassed', 'always']",
        "the user the user the user",
    ], done.stderr


def test_importing_it_is_light_and_changes_nothing(tmp_path):
    program = (
        "import sys; finders = [*sys.meta_path]; import ranktrace; "
        "print(finders == sys.meta_path, {'numpy', 'ranktrace._api'} & {*sys.modules})"
    )
    assert run(sys.executable, "-c", program, cwd=tmp_path).stdout == "True set()\n"


def test_every_public_name_exists():
    assert all(getattr(ranktrace, name) for name in ranktrace.__all__)
    assert not hasattr(ranktrace, "opened")


def test_the_manuals_example(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/toolchain.md").read_text(), re.S)[1], {})
    assert capsys.readouterr().out == "ddp-wrapper-bypassed 0 23\n0.weight\n"
