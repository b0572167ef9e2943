"""Reports the wrong results of collectives that `distributed/wrong_results.py` finds."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.distributed.collectives import describe_collective
from ranktrace._analyzer.distributed.wrong_results import (
    WrongMean,
    WrongResult,
    wrong_ddp_means,
    wrong_results,
)
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import span_of_ranks


@rule(
    "collective-wrong-result",
    Category.COLLECTIVE,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.collectives],
    silence_needs=[needs.collective_values, needs.all_transfers],
    explained_by=["collective-mismatch", "async-collective-not-awaited"],
    also_reads=[Probe.AUTOGRAD, Probe.OPTIMIZERS],
)
def check(run: Run) -> Iterator[Fault]:
    """A collective returns something other than its inputs imply.

    Sketches are linear, so the trace can audit every sum without the tensors: all-reduce,
    reduce-scatter, broadcast, all-gather, and the mean that DDP makes of the local gradients.

    **Why it matters.** Either the buffer was written while the collective was under way, or the
    hardware or the library corrupted it.

    **Fix.** Leave the buffer alone until `wait()` has returned. If it is, test the named rank's
    memory and links.

    **Not reported.** Rounding, integers and non-finite values in sums, communication hooks, a
    `premul_sum` whose factor is a tensor, and collectives whose result the trace does not hold,
    such as DTensor's. A mean of DDP's that is off alike on all ranks is `info`, since a gradient
    hook may have changed it.
    """
    if results := list(wrong_results(run)):
        earliest = min(results, key=lambda result: result.collective.first.step)
        yield _report_result(earliest)
    for mean in wrong_ddp_means(run):
        yield _report_mean(mean)


def _report_result(result: WrongResult) -> Fault:
    calls = result.collective.calls
    call = calls[result.wrong_ranks[0]]
    is_wrong_on_all = len(result.wrong_ranks) == len(calls)
    remedy = "Leave the buffer alone until the collective is done. If it is, suspect the hardware."
    if call.subject == "all_gather" and is_wrong_on_all:
        remedy = f"Give each part its own tensor, which `[tensor] * n` does not. {remedy}"
    return Fault(
        step=call.step,
        ranks=list(calls),
        blame=[] if is_wrong_on_all else result.wrong_ranks,
        message=f"What {span_of_ranks(result.wrong_ranks)} received from this "
        f"{describe_collective(call)} is not what the ranks' inputs imply.",
        sites=site(call),
        remedy=remedy,
    )


def _report_mean(mean: WrongMean) -> Fault:
    ranks = mean.point.ranks
    is_wrong_on_all = len(mean.wrong_ranks) == len(ranks)
    return Fault(
        step=mean.point.step,
        ranks=ranks,
        blame=[] if is_wrong_on_all else mean.wrong_ranks,
        message=f"After DDP's all-reduce, the gradients on {span_of_ranks(mean.wrong_ranks)} are "
        "not the mean of the ranks' own.",
        sites=site(mean.backward),
        remedy="Look for a hook that changes gradients during backward. If there is none, "
        "suspect the hardware.",
        severity=Severity.INFO if is_wrong_on_all else None,
    )
