"""Sums under NCCL, and communication that overlaps with training.

Here gloo stands in. tests/gpu/test_nccl.py runs the classes with NCCL itself.
"""

import re

import pytest

import ranktrace
from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run

SUMS = [
    *("sum", "asynchronous", "avg", "premul", "bfloat16", "float16", "subnormal", "gather"),
    *("scatter", "scatter_avg", "scatter_premul", "coalesced_sums", "coalesced_async_sums"),
    *("coalesced_broadcasts", "coalesced_async_broadcasts"),
]
STEPS = 6


@pytest.fixture
def device_type():
    return "cpu"


def open_without_gaps(path):
    run = open_run(path)
    for rank in run.ranks.values():
        assert [gap.details for gap in rank.of_kind("gap")] == []
    return run


class TestSums:
    @pytest.fixture
    def folder(self, ran, device_type):
        return ran("nccl_sums", device_type, *SUMS, ranks=2).folder

    @pytest.mark.parametrize("case", SUMS)
    def test_a_right_result_is_read_and_passes(self, folder, case):
        run = open_without_gaps(folder / case)
        for call in run.rank(0).of_kind("collective"):
            assert call.readings_of("received")
        assert [finding.message for finding in check(run).findings] == []

    @pytest.mark.parametrize("case", SUMS)
    def test_a_result_that_is_wrong_on_all_ranks_is_reported(self, folder, case):
        findings = check(open_run(folder / f"{case}-wrong")).findings
        assert [(each.rule, each.severity) for each in findings] == [
            ("collective-wrong-result", "error")
        ]

    def test_each_rank_has_its_own_factor(self, folder):
        ranks = open_run(folder / "scatter_premul").ranks.values()
        assert [rank.of_kind("collective")[0].details["factor"] for rank in ranks] == [0.25, 1.5]

    def test_the_work_of_a_coalesced_call_is_not_followed_since_it_never_ends(self, folder):
        calls = open_run(folder / "coalesced_async_broadcasts").rank(0).of_kind("collective")
        assert [call.details.get("coalesced") for call in calls] == [True, True, None]
        assert not any(call.outcome.get("queued") for call in calls[:2])


def matrix(name):
    return pytest.param(name, marks=pytest.mark.matrix)


class TestLayouts:
    # Layouts that share an import are trained by one job.
    JOBS = (("by_hand", "fsdp2"), ("ddp", "tensor_parallel"), ("zero_bubble",), ("zero3", "zero2"))
    LAYOUTS = (
        *("by_hand", "fsdp2"),
        *map(matrix, ("ddp", "tensor_parallel", "zero3", "zero2", "zero_bubble")),
    )

    @pytest.fixture
    def job_of(self, ran, device_type):
        def job_of(layout):
            (layouts,) = (each for each in self.JOBS if layout in each)
            return ran("nccl_jobs", device_type, "--record", *layouts, ranks=2)

        return job_of

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_no_bit_changes_no_rule_fires_and_timing_does_not_show(self, job_of, layout):
        done = job_of(layout)
        plain, *recorded = re.findall(rf"evidence: {layout}=(\w+)", done.stdout)
        assert recorded == [plain, plain]
        run = open_without_gaps(done.folder / layout)
        assert run.step_count == STEPS
        assert [each.message for each in check(run).findings if each.severity != "info"] == []
        difference = ranktrace.diff(done.folder / layout, done.folder / f"{layout}-lagging")
        assert difference.equal, difference

    @pytest.mark.parametrize(
        ("layout", "unread"),
        [
            ("by_hand", [["gradient"]]),
            ("fsdp2", [["gradient"], ["carried_gradient", "gradient"], ["carried_gradient"]]),
            pytest.param("zero3", [["gradient"]] * 2, marks=pytest.mark.matrix),
            pytest.param("zero2", [["gradient"]] * 2, marks=pytest.mark.matrix),
            pytest.param("ddp", [[]], marks=pytest.mark.matrix),
        ],
    )
    def test_gradients_are_read_unless_another_stream_writes_them(self, job_of, layout, unread):
        step = open_run(job_of(layout).folder / layout).rank(0).steps[2]
        backwards = step.of_kind("backward")
        assert [each.outcome.get("in_flight", []) for each in backwards] == unread
        for backward, roles in zip(backwards, unread, strict=True):
            assert bool(backward.readings_of("gradient")) == ("gradient" not in roles)
            assert not any(map(backward.readings_of, roles))
        assert step.updates[0].applied
