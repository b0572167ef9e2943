"""`trace export` as a Perfetto timeline."""

import json
from itertools import combinations

from tests.fabricate import bypassed, fabricate, healthy


def timeline(cli, tmp_path, program, ranks=2, *options):
    fabricate(tmp_path, program, ranks)
    assert cli("export", "run", "-o", "t.json", *options).status == 0
    text = (tmp_path / "t.json").read_text()
    return json.loads(text, parse_constant=lambda name: 1 / 0)["traceEvents"]


def named(entries, name):
    return [entry for entry in entries if entry["name"] == name]


def test_ranks_steps_calls_findings_and_curves(cli, tmp_path):
    entries = timeline(cli, tmp_path, bypassed)
    titles = [entry["args"]["name"] for entry in named(entries, "process_name")]
    assert titles == ["rank 0 on node", "rank 1 on node"]
    step, backward = named(entries, "step 1")[0], named(entries, "backward")[1]
    assert step["ts"] < backward["ts"] < step["ts"] + step["dur"]
    assert (backward["dur"], backward["args"]["line"]) == (1000, "train.py:11")
    assert len(named(entries, "error: ddp-wrapper-bypassed")) == 2
    assert [[*entry["args"].values()] for entry in named(entries, "learning_rate")] == [[0.1]] * 8


def test_a_collective_has_one_number_on_all_ranks(cli, tmp_path):
    entries = timeline(cli, tmp_path, healthy, 2, "--steps", "1:3")
    assert [e["args"]["collective"] for e in named(entries, "all_reduce")] == [1, 2, 1, 2]


def test_slices_of_a_track_nest_and_a_call_that_hangs_lasts_to_the_end(cli, tmp_path):
    def program(rank):
        first, second = (rank.begin("collective", "all_reduce") for _ in range(2))
        module = rank.begin("module", "layer", model="", **{"class": "Linear"})
        with rank.call("backward") as backward:
            backward.read("loss", {"0": float("nan")})
            rank.end(first, "collective")
            rank.end(module, "module")
        rank.end(second, "collective")
        rank.begin("collective", "barrier")
        rank.event("stall", "\udcff", seconds=30, threads=[])
        rank.exits = False

    entries = timeline(cli, tmp_path, program, 1)
    slices = [(e["tid"], e["ts"], e["ts"] + e["dur"]) for e in entries if e["ph"] == "X"]
    assert len(slices) == 7  # with the step and the finding
    for (track, start, end), (other, later, last) in combinations(sorted(slices), 2):
        assert track != other or not start < later < end < last
    (barrier,) = named(entries, "barrier")
    assert (round(barrier["dur"]), barrier["args"]["what"]) == (1000, "never finished")
