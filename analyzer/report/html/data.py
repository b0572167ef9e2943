"""What the page's script draws."""

from collections.abc import Sequence

from ranktrace._analyzer.finding import Finding
from ranktrace._analyzer.report.commands import command
from ranktrace._analyzer.report.html.curves import curves
from ranktrace._analyzer.report.html.divergence import ReplicaDistances, between_runs
from ranktrace._analyzer.report.html.timelines import timelines
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.labels import clipped
from ranktrace._analyzer.report.replayed import Replayed
from ranktrace._analyzer.report.side_by_side import SideBySide
from ranktrace._analyzer.run import Run, Status


def page_data(
    run: Run,
    findings: Sequence[Finding],
    apart: ReplicaDistances,
    beside: SideBySide | None,
    replay: Replayed | None,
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
            {"rule": f.rule, "severity": f.severity, "step": f.step, "message": clipped(f.message)}
            for f in findings
        ],
        "divergence": apart.plots,
        "against": against,
        "curves": curves(run, {rank for finding in findings for rank in finding.blame}, good),
        "timelines": timelines(run, findings, leading, wanted, good, fault),
        "firstStep": next(iter(leading), None),
        "hasPeers": len(run.ranks) > 1,
        "goodHasPeers": good is not None and len(good.ranks) > 1,
        "isComplete": run.status == Status.COMPLETE,
        "showCommand": command("show", run, "--step"),
    }
