"""What the page's script draws."""

from collections.abc import Sequence

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.report.commands import trace_command
from ranktrace._analyzer.report.content.formatting import truncated
from ranktrace._analyzer.report.content.side_by_side import SideBySide
from ranktrace._analyzer.report.html.curves import curves
from ranktrace._analyzer.report.html.distances import ReplicaDistances, between_runs
from ranktrace._analyzer.report.html.timelines import timelines
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.replayed import ReplaySummary
from ranktrace._analyzer.trace.run import Run, RunStatus


def page_data(
    run: Run,
    findings: Sequence[Finding],
    apart: ReplicaDistances,
    beside: SideBySide | None,
    replay: ReplaySummary | None,
) -> Json:
    good = beside.good if beside else None
    against = between_runs(beside.comparison) if beside and beside.comparison else None
    maps = [each for plots in (against, apart.plots) if plots for each in plots["heatmap"]["maps"]]
    leading = [replay.step] if replay else []
    leading += [finding.step for finding in findings[:1]]
    leading += [beside.step] if beside and beside.step is not None else []
    wanted = [apart.first_step or 0, *(effect.step for f in findings for effect in f.effects)]
    wanted += [step for each in maps for step in each["targets"]]
    fault = replay.fault.event if replay and replay.fault else None
    return {
        "findings": [
            {
                "rule": f.rule,
                "severity": f.severity,
                "step": f.step,
                "message": truncated(f.message),
            }
            for f in findings
        ],
        "divergence": apart.plots,
        "against": against,
        "curves": curves(run, {rank for finding in findings for rank in finding.blame}, good),
        "timelines": timelines(run, findings, leading, wanted, good, fault),
        "firstStep": next(iter(leading), None),
        "hasPeers": len(run.ranks) > 1,
        "goodHasPeers": good is not None and len(good.ranks) > 1,
        "isComplete": run.status == RunStatus.COMPLETE,
        "showCommand": trace_command("show", run, "--step"),
    }
