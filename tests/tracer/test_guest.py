"""The recorder is a guest: the script runs as it would alone."""

import json
import shutil
import sys

import pytest

from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ROOT, run, trace

DEEPEST = ["--level", "op", "--keep", "weights,inputs,activations", "--snapshot-every", "1"]


@pytest.mark.parametrize("options", [[], DEEPEST], ids=["default", "deepest"])
def test_own_modules_pickles_and_activations(tmp_path, options):
    shutil.copy(PROGRAMS / "guest.py", tmp_path)
    for name in ("tracer", "analyzer", "replay", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'the user'\n")
    variables = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path)}
    plain = run(sys.executable, "guest.py", **variables)
    recorded = trace("record", "-o", "run", *options, "guest.py", **variables)
    assert (plain.returncode, recorded.returncode) == (0, 0), plain.stderr + recorded.stderr
    assert "alive: [0, 0, 0, 0]" in plain.stdout
    assert "interrupted: True" in plain.stdout
    assert recorded.stdout == plain.stdout
    assert (open_run(tmp_path / "run").step_count, open_run(tmp_path / "run").warnings) == (4, [])


@pytest.mark.matrix
def test_a_failure_in_any_probe_costs_one_warning_and_a_marked_gap(ran):
    done = ran("failing_probes")
    report = json.loads(done.stdout)
    probes = {path.name for path in (ROOT / "tracer/probes").glob("[a-z]*.py")}
    reached = {place.partition(":")[0] for place in report["results"]}
    assert probes - reached <= {"ending.py", "watchdog.py"}  # which act after or beside training
    for place, result in report["results"].items():
        assert result["weights"] == report["plain"], place
        assert len(result["warnings"]) == 1, place
        assert "injected" in result["warnings"][0], place
        (warning,) = open_run(done.folder / result["run"]).warnings
        assert "gap" in warning, place


def test_a_forked_child_never_writes_into_its_parents_trace(recorded):
    run = open_run(recorded(PROGRAMS / "forks_early.py").run)
    assert (run.step_count, run.warnings, run.ranks[0].of_kind("seed")) == (4, [], [])
