"""Every command on runs that did little or no training."""

import json

import pyarrow.parquet as pq
import pytest

from tests.fabricate import healthy


def nothing(rank):
    pass


def inference(rank):
    for batch in range(2):
        rank.forward(batch, grad=False, training=False)


def lone_backward(rank):
    rank.forward(0)
    rank.backward(0)


def one_step(rank):
    healthy(rank, steps=1)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("program", [nothing, inference, lone_backward, one_step])
def test_every_command_answers(cli, make_run, tmp_path, program, ranks):
    run, steps = make_run(program, ranks).path, int(program is one_step)
    is_idle = program in (nothing, inference)

    def answer(*words):
        done = cli(*words)
        assert (done.status, done.err) == (0, "")
        return done.out

    shown = json.loads(answer("show", run, "--format", "json"))
    assert (shown["steps"], shown["status"]) == (steps, "complete")
    assert f"{steps} step" in answer("show", run)
    assert "the tail after the last update" in answer("show", run, "--step", steps)
    assert ("none were read" in answer("show", run, "--parameters")) == (program is nothing)
    assert "has no step" in cli("show", run, "--step", steps + 1).err

    checked = answer("check", run)
    assert checked.startswith("No findings from")
    assert ("The run trained nothing" in checked) == is_idle
    answer("report", run)
    assert ("The run trained nothing" in (tmp_path / "report.html").read_text()) == is_idle

    answer("export", run)
    assert pq.read_table(tmp_path / "tables/steps.parquet").num_rows == ranks * (steps + 1)
    answer("export", run, "-o", "timeline.json")
    assert json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]

    repeated = cli("diff", run, make_run(program, ranks).path)
    assert repeated.status == (2 if program is nothing else 0)
    among_ranks = cli("diff", run)
    assert among_ranks.status == (0 if steps and ranks > 1 else 2)
    assert ranks == 1 or steps or "nothing that should be equal" in among_ranks.err


@pytest.mark.parametrize("program", [nothing, inference, lone_backward, one_step])
def test_beside_a_longer_run(cli, make_run, program):
    run, longer = make_run(program).path, make_run(healthy).path
    compared = cli("diff", run, longer)
    if program is one_step:
        assert (compared.status, "Only those that both have" in compared.out) == (0, True)
    else:
        assert (compared.status, "finished no step" in compared.err) == (2, True)
    assert cli("report", run, "--against", longer).status == 0
    is_refused = "no training step to learn from" in cli("check", longer, "--against", run).err
    assert is_refused == (program in (nothing, inference))
