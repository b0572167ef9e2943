"""The real megatron-core on a CPU: its GPTModel, DDP, optimizers and schedules."""

import contextlib

import numpy as np
import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.distributed.parameter_placement import parameter_placements
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import evidence
from tests.forking import Forker
from tests.megatron_jobs import FAULTY_STEP, LAYOUTS, PROGRAM, ForkedJob, LaunchedJob

matrix = pytest.mark.matrix
NORM = "decoder.final_layernorm.weight"


@pytest.fixture(scope="module")
def forker():
    """Importing megatron takes longer than a job does."""
    prelude = (
        f"import sys; sys.path.append({str(PROGRAM)!r}); import stubs; stubs.install('cpu')\n"
        "import megatron.core.models.gpt.gpt_layer_specs, megatron.core.optimizer"
    )
    with contextlib.closing(Forker(prelude)) as forker:
        yield forker


@pytest.fixture(scope="module")
def job(forker, tmp_path_factory):
    jobs = {}

    def once(flags, ranks=2):
        if (flags, ranks) not in jobs:
            folder = tmp_path_factory.mktemp("megatron")
            jobs[flags, ranks] = ForkedJob(forker, folder, "cpu", flags, ranks)
        return jobs[flags, ranks]

    return once


def placements(job, rank):
    return {each.name: each for each in parameter_placements(job.run, job.run.rank(rank))}


def sketches(event, role):
    return {name: each.fingerprint["sketch"] for (_, name), each in event.tensors(role).items()}


@pytest.mark.parametrize(
    "layout", ["data", *(pytest.param(each, marks=matrix) for each in list(LAYOUTS)[1:])]
)
def test_a_nan_is_found_in_its_step_and_on_its_rank(job, layout):
    job(f"{LAYOUTS[layout]} --fault nan-gradient").assert_blames_the_last_rank_for_a_nan()


@matrix
@pytest.mark.parametrize(
    "flags",
    [
        *LAYOUTS.values(),
        "--whole --overlap --rate 1e-5",  # too little to change a bfloat16 weight of 1
        "--dtype float32 --overlap",
        "--dtype float32 --whole",
        "--dtype float32 --whole --layer-wise",
        "--dtype float16 --split pipeline",
    ],
)
def test_a_correct_job_raises_no_alarm_and_shows_its_own_figures(job, flags):
    assert job(flags).alarms == []
    job(flags).assert_shows_what_megatron_prints()


@matrix
def test_recording_changes_no_bit(job, forker, tmp_path):
    recorded = job(LAYOUTS["data"])
    plain = forker.run(*recorded.words, cwd=tmp_path, ranks=2)
    assert evidence(plain.stdout) == evidence(recorded.stdout)


@matrix
def test_buffers_are_read_before_their_reduction_and_after_their_gather(job):
    """With and without overlap the numbers are the same, and so must the readings be."""
    overlapped, plain = [job(flags).run.rank(1) for flags in (LAYOUTS["data"], "--fusion")]
    for kind, role in (("forward", "weight"), ("backward", "gradient")):
        ours = [each.hashes(role) for each in overlapped.steps[1].of_kind(kind)]
        assert [len(each) for each in ours] == [28, 28]
        assert ours == [each.hashes(role) for each in plain.steps[1].of_kind(kind)]


@matrix
def test_the_distributed_optimizers_slices_add_up_to_the_whole_gradient(job):
    def applied(flags, rank):
        (update,) = job(flags).run.rank(rank).steps[0].updates
        return sketches(update.inner_steps[0], "applied_gradient")

    whole = applied("--dtype float32 --whole", 0)
    slices = [applied("--dtype float32 --overlap", rank) for rank in (0, 1)]
    assert len(whole) == 28
    assert slices[0].keys() != slices[1].keys()
    for name, sketch in whole.items():
        np.testing.assert_allclose(sum(each.get(name, 0) for each in slices), sketch, atol=1e-5)


@matrix
def test_tensor_parallel_shards_and_replicas_are_declared(job):
    grid = job("--split tensor", ranks=4)
    assert grid.alarms == []
    placed = placements(grid, 1)
    column, row = [placed[f"decoder.layers.0.mlp.linear_fc{each}.weight"] for each in (1, 2)]
    assert (column.whole_shape, column.layout["offsets"]) == ([128, 32], [64, 0])
    assert column.replicas == row.replicas == [1, 3]
    assert (row.whole_shape, row.layout["offsets"]) == ([32, 128], [0, 64])
    assert (placed[NORM].replicas, placed[NORM].is_inferred) == ([0, 1, 2, 3], False)


@matrix
def test_experts_are_no_replicas_and_their_router_is(job):
    placed = placements(job(LAYOUTS["expert"]), 1)
    assert placed["decoder.layers.0.mlp.router.weight"].replicas == [0, 1]
    assert placed["decoder.layers.0.mlp.experts.local_experts.0.linear_fc1.weight"].replicas == [1]


@matrix
@pytest.mark.parametrize(
    ("flags", "rule", "step", "remedy"),
    [
        ("--fault drift --whole", "replicas-diverged", FAULTY_STEP, ""),
        ("--fault drift --split tensor", "replicas-diverged", FAULTY_STEP, ""),
        ("--fault nan-loss --split pipeline --dtype float16", "non-finite", FAULTY_STEP, ""),
        ("--fault not-cleared", "gradients-not-cleared", 1, "zero_grad_buffer"),
        ("--fault not-reduced", "gradients-differ", 0, "finalize_model_grads"),
        ("--fault not-reduced --whole", "gradients-differ", 0, ""),
        ("--fault untied --split pipeline", "tied-weights-diverged", 0, ""),
        ("--fault same-data --split expert", "same-data-on-all-ranks", 0, ""),
    ],
)
def test_rules_apply(job, flags, rule, step, remedy):
    (finding,) = job(flags).alarms
    assert (finding.rule, finding.step) == (rule, step)
    assert remedy in finding.remedy


@matrix
def test_a_nan_at_which_megatron_raises_inside_backward_is_found(forker, tmp_path):
    flags = ["--overlap", "--check-for-nan", "--fault", "nan-gradient"]
    done = forker.run(PROGRAM / "train.py", "cpu", *flags, cwd=tmp_path, ranks=2, record_into="run")
    assert "found NaN in local grad norm" in done.stderr
    alarms = check(open_run(tmp_path / "run")).alarms
    (finding,) = [each for each in alarms if each.rule == "non-finite"]
    assert (finding.step, finding.ranks) == (FAULTY_STEP, [1])


@matrix
@pytest.mark.parametrize("flags", [*LAYOUTS.values(), "--dtype float16"])
def test_a_step_replays_exactly_from_a_snapshot(tmp_path, flags):
    LaunchedJob(tmp_path, "cpu", flags).assert_replays_from_a_snapshot()
