"""The declared types of event details match what is recorded, and what the docs say."""

import pickle

import pytest

from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reference import with_current_reference
from ranktrace._tracer.format.run_folder import finished_files
from ranktrace._tracer.format.vocabulary import KIND_SPECS, Kind, Phase
from tests.commands import ROOT
from tests.fabricate import healthy
from tests.tracer.format.conformance import violations

# Between them: DDP, loaders, a scheduler, checkpoints, clipping, a loss scaler and a crash.
CASES = ["ddp_batchnorm_workers", "clip_before_unscale", "one_rank_crashes_on_bad_label"]


def assert_conforms(run):
    files = finished_files(run)
    assert files
    for path in files:
        assert violations(TraceFile(path)) == []


def test_the_sample_of_the_first_release_conforms():
    assert_conforms(ROOT / "traces/sample-v1")


@pytest.mark.parametrize("name", CASES)
def test_real_recordings_conform(recorded_case, name):
    assert_conforms(recorded_case(name).run)


def test_fabricated_runs_conform(make_run):
    assert_conforms(make_run(healthy, 2).path)


def test_a_departure_from_the_types_is_noticed(make_run):
    def program(rank):
        for kind, details in [
            ("exit", "{}"),
            ("seed", '{"seed": "1"}'),
            ("graph", '{"nodes": [{"name": "A", "colour": 1}]}'),
            ("other", ""),
        ]:
            rank.writer.add_event(kind, Phase.INSTANT, rank.time_ns, details=details)
        rank.event("step_mark").read("loss", {"0": 1.0})

    assert violations(make_run(program).rank(0).file) == [
        "exit: Object missing required field `status`",
        "graph: undeclared key colour",
        "seed: Expected `int | null`, got `str` - at `$.seed`",
        "step_mark: undeclared role loss",
        "there is no kind 'other'",
    ]


def test_a_kind_is_the_string_that_is_stored():
    for kind, spec in KIND_SPECS.items():
        assert getattr(Kind, kind.upper()) is kind
        assert f"{kind}" == spec.value == pickle.loads(pickle.dumps(kind))


def test_the_reference_in_the_docs_is_current():
    page = (ROOT / "docs/format.md").read_text()
    assert page == with_current_reference(page), "run `make docs`"
