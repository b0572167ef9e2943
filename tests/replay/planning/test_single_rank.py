"""One rank replays without its peers, from the collectives' results that were kept."""

import shutil

import h5py
import pytest

from tests.commands import PROGRAMS, ask

KEEP = ("--keep", "collectives", "--steps", "5:7")


@pytest.fixture
def kept(recorded):
    return recorded(PROGRAMS / "exchanges.py", ranks=2, options=KEEP)


def outcome(result):
    return result["exact"], result["alone"], result["ranks"]


def test_a_rank_replays_with_none_of_its_peers_files(kept, tmp_path):
    run = shutil.copytree(kept.run, tmp_path / "run", ignore=shutil.ignore_patterns("rank0*"))
    result = ask("replay", run, "--step", 6, "--rank", 1, cwd=kept.folder)
    assert outcome(result) == (True, True, [1]), result
    assert result["from_step"] in (5, 6)
    assert result["fallbacks"] == result["notes"] == []


@pytest.mark.matrix
def test_an_earlier_replay_keeps_the_results_and_changes_no_bit(kept, tmp_path):
    again = tmp_path / "again"
    first = ask("replay", "run", "--step", 8, "--keep", "collectives", "-o", again, cwd=kept.folder)
    assert outcome(first) == (True, False, [0, 1]), first
    result = ask("replay", again, "--step", 8, "--rank", 0, cwd=kept.folder)
    assert outcome(result) == (True, True, [0]), result


@pytest.mark.matrix
def test_wrong_results_end_in_a_replay_of_all_ranks(kept, tmp_path):
    run = shutil.copytree(kept.run, tmp_path / "run")
    with h5py.File(run / "rank1.tensors/kept-000006.h5", "r+") as file:
        for collective in file["collectives"].values():
            for result in collective.values():
                result[...] = result[()] * 2
    result = ask("replay", run, "--step", 6, "--rank", 1, cwd=kept.folder)
    assert outcome(result) == (True, False, [1]), result
    assert result["fallbacks"][0]["alone"]


@pytest.mark.matrix
def test_a_rank_that_its_script_spawns_replays_alone(recorded):
    folder = recorded(PROGRAMS / "ranks.py", "spawn", options=KEEP[:2]).folder
    assert outcome(ask("replay", "run", "--step", 1, "--rank", 1, cwd=folder)) == (True, True, [1])


@pytest.mark.matrix
@pytest.mark.parametrize(
    "case",
    ["dtensor_tensor_parallel", "ddp_unused_experts", "fsdp1_flat_parameters", "lightning_ddp"],
)
def test_other_parallelisms_replay_alone(recorded_case, case):
    folder = recorded_case(case, options=KEEP[:2]).folder
    assert outcome(ask("replay", "run", "--step", 4, "--rank", 1, cwd=folder)) == (True, True, [1])


@pytest.mark.matrix
def test_collectives_that_a_hook_chains_on_other_threads_need_all_ranks(recorded_case):
    folder = recorded_case("ddp_powersgd_hook", options=KEEP[:2]).folder
    assert outcome(ask("replay", "run", "--step", 4, "--rank", 1, cwd=folder)) == (True, False, [1])
