"""What each command prints, and the status with which it exits."""

import json
import os
import shlex
import sys

import pytest

from tests.commands import run as run_command
from tests.fabricate import bypassed, fabricate, healthy


def answer(result):
    return json.loads(result.out, parse_constant=lambda name: 1 / 0)


def test_check_reads_like_a_compiler(cli, tmp_path):
    fabricate(tmp_path, bypassed, 2)
    result = cli("check", "run")
    assert result.status == 1
    assert result.out.splitlines()[:3] == [
        "error[ddp-wrapper-bypassed] step 0, ranks 0-1",
        "  The forward pass called the module inside DistributedDataParallel, so no gradient was "
        "averaged.",
        "  train.py:10 |  statement_10()",
    ]
    assert "See it happen: trace replay run --step 0" in result.out


@pytest.mark.parametrize("words", [["check"], ["report", "-o", "report.md"]])
def test_no_replay_is_suggested_for_a_run_that_cannot_have_one(cli, tmp_path, words):
    fabricate(tmp_path, bypassed, 2, entropy="")  # as ranktrace.record() leaves it
    text = cli(*words, "run").out
    if words[0] == "report":
        text = (tmp_path / "report.md").read_text()
    assert "ddp-wrapper-bypassed" in text
    assert "trace replay" not in text


def test_a_clean_run_says_what_was_checked_and_what_was_not(cli, tmp_path):
    fabricate(tmp_path, healthy, 2)
    result = cli("check", "run")
    assert result.status == 0
    assert "No findings" in result.out
    assert "ddp-wrapper-bypassed" in result.out
    assert "Skipped, as no torch scheduler was stepped" in result.out


def test_json_has_the_promised_keys(cli, tmp_path):
    fabricate(tmp_path, bypassed, 2)
    shown = answer(cli("show", "run", "--format", "json"))
    assert (shown["steps"], shown["ranks"], shown["status"]) == (4, [0, 1], "complete")
    checked = answer(cli("check", "run", "--format", "json"))
    (finding,) = checked["findings"]
    assert finding.keys() >= {"rule", "category", "severity", "step", "ranks", "blame", "tensors"}
    assert finding.keys() >= {"message", "remedy"}
    assert finding["locations"][0] == {"file": "train.py", "line": 10}
    assert checked["skipped"][0].keys() == {"rule", "reason"}
    first = answer(cli("diff", "rank0", "rank1", "--run", "run", "--format", "json"))["first"]
    assert first.keys() >= {"step", "kind", "name", "distance", "locations"}


def test_json_stays_strict_with_non_finite_values(cli, tmp_path):
    def program(rank):
        rank.wrap()
        rank.weights["first.weight"][0] = float("nan") if rank.number else 0
        rank.step(0)

    fabricate(tmp_path, program, 2)
    result = cli("diff", "run/rank0", "run/rank1", "--format", "json")
    assert (result.status, answer(result)["first"]["distance"]) == (1, None)


@pytest.mark.parametrize(
    "sides",
    [
        ["rank0", "rank1"],
        ["0", "1"],
        ["traces/run/rank0", "traces/run/rank1/"],
        ["traces/run/rank0.h5", "traces/run/rank1.h5"],
        ["traces/run/0", "rank1", "--run", "traces/run/"],
    ],
)
def test_ways_to_name_two_ranks(cli, tmp_path, sides):
    fabricate(tmp_path / "traces", bypassed, 2)
    assert cli("diff", *sides).out.startswith("rank 0 and rank 1 part ways in step 0")


def test_the_default_run_is_the_latest(cli, tmp_path):
    for name, steps, written in [("b", 1, 100), ("a", 2, 200)]:
        path = fabricate(tmp_path / name, lambda rank, steps=steps: healthy(rank, steps)).path
        (tmp_path / "traces").mkdir(exist_ok=True)
        os.utime(path.rename(tmp_path / "traces" / name), (written, written))
    assert cli("show").out.startswith("traces/a: 1 rank, 2 steps, complete")


def test_show_lists_a_step_in_order_and_like_ranks_once(cli, tmp_path):
    fabricate(tmp_path, healthy, 2)
    title, *rows = cli("show", "run", "--step", 1).out.splitlines()
    assert title == "Step 1 on rank 0 (rank 1: the same calls)"
    calls = ["forward", "ddp_forward", "backward", "all_reduce", "optimizer_step"]
    assert [row.split()[2] for row in rows] == calls
    assert rows[2].endswith("statement_11()")


def test_show_says_where_each_rank_of_a_killed_run_stopped(cli, tmp_path):
    def program(rank):
        healthy(rank, 2)
        rank.begin("collective", "barrier" if rank.number else "all_reduce", 20 + rank.number)
        rank.exits = False

    fabricate(tmp_path, program, 2, exit_status=None)
    rows = [" ".join(line.split()) for line in cli("show", "run").out.splitlines()]
    assert "rank 0 step 2, inside all_reduce train.py:20" in rows
    assert "rank 1 step 2, inside barrier train.py:21" in rows


def test_the_users_text_stays_text(cli, tmp_path):
    source = "[bold red]x[/] \x1b[2J\x1b]0;title\x07 :smile: \u202e\n" * 20
    path = fabricate(tmp_path, bypassed, 2, source=source).path.rename("my run; $(rm x)")
    out = cli("check", path).out
    assert "[bold red]x[/]" in out
    assert ":smile:" in out
    assert not set(out) & set("\x1b\x07\u202e")
    suggested = next(line for line in out.splitlines() if "See it happen" in line).partition(": ")
    assert shlex.split(suggested[2]) == ["trace", "replay", str(path), "--step", "0"]


def test_analysis_imports_no_torch_and_ignores_modules_named_like_ours(tmp_path):
    fabricate(tmp_path, bypassed, 2)
    for name in ("torch", "tracer", "analyzer", "replay"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported the wrong {name}')")
    done = run_command("trace", "check", "run", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stderr) == (1, "")


def test_help_imports_nothing_heavy(tmp_path):
    done = run_command(
        sys.executable, "-X", "importtime", "-m", "ranktrace", "--help", cwd=tmp_path
    )
    assert "record" in done.stdout
    assert not {"numpy", "h5py", "rich", "torch"} & set(done.stderr.split())


def test_a_resumed_run_shows_the_step_that_it_restored(cli, tmp_path):
    def program(rank):
        rank.event("load_state", "SGD", of="optimizer", updates=400)
        healthy(rank)

    fabricate(tmp_path, program)
    assert "step 0 began from a state of 400 updates" in cli("show", "run").out
