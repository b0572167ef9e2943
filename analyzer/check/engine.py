"""Runs the rules on a run, and puts what they find in order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.baseline.causes import unexplained_changes
from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence
from ranktrace._analyzer.check.baseline.good_runs import Baseline
from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.finding import Fault, Finding, Severity
from ranktrace._analyzer.check.gaps import failed_probe_reason, is_affected_by_gap
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.cache import RankSummary
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import with_callers
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._analyzer.workers.indexing import index_ranks
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind


class SkippedRule(NamedTuple):
    rule: str
    reason: str


@dataclass(frozen=True)
class CheckResult:
    findings: list[Finding]  # the gravest first, then the earliest
    applied: list[str]  # names of rules
    skipped: list[SkippedRule]
    ignored: int = 0  # findings that the user's settings or comments silence
    against: Sequence[Path] = ()  # the good runs
    notes: Sequence[str] = ()  # what limits the comparison with them
    withheld: Sequence[Finding] = ()  # those that rest on something that the trace lacks
    shortfall: str = ""  # a sentence for the headline, if the trace is not whole

    @property
    def withheld_alarms(self) -> list[Finding]:
        return [finding for finding in self.withheld if finding.is_alarm]

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_alarm]

    @property
    def skipped_by_reason(self) -> dict[str, list[str]]:
        rules: dict[str, list[str]] = {}
        for rule, reason in self.skipped:
            rules.setdefault(reason, []).append(rule)
        return rules


def check(
    run: Run,
    config: CheckConfig | None = None,
    against: Sequence[Run] = (),
    executor: Executor | None = None,
) -> CheckResult:
    """`against` are good runs of the same training. One of another model is a TraceError.

    With an executor, the ranks are summarised there and not held in memory.
    """
    config = config or CheckConfig()
    rules = {rule.name: rule for rule in config.select_rules(all_rules())}
    if executor:
        index_ranks(run, executor, _summaries_for(rules))
    baseline = Baseline(run, against)
    findings, applied, skipped = [], [], []
    withheld: list[Finding] = []
    evidence: dict[str, ChangeEvidence] = {}
    for rule in rules.values():
        if lack := baseline.lack(rule) if rule.needs_good_run else _lack(run, rule):
            # What a failed probe did not record may well have happened.
            if not rule.needs_good_run and lack != needs.ONE_RANK:
                lack = failed_probe_reason(run, rule) or lack
            skipped.append(SkippedRule(rule.name, lack))
            continue
        faults = baseline.changes(rule) if rule.needs_good_run else _merged(rule.check(run))
        doubtful = [fault for fault in faults if is_affected_by_gap(run, rule, fault)]
        if reason := _why_not_applied(run, rule, faults, doubtful):
            skipped.append(SkippedRule(rule.name, reason))
        else:
            applied.append(rule.name)
        for fault in doubtful:
            if graded := config.apply_overrides(run, _finding(rule, fault)):
                withheld.append(graded)
        findings += [_finding(rule, fault) for fault in faults if fault not in doubtful]
        evidence.update((rule.name, f.evidence) for f in faults if isinstance(f, Change))
    causes = _under_their_causes([f for f in findings if not rules[f.rule].needs_good_run], rules)
    if changes := [f for f in findings if rules[f.rule].needs_good_run]:
        new_findings = [f for f in causes if not _is_in_all(against, rules[f.rule])]
        causes += unexplained_changes(changes, evidence, new_findings, rules)
    wanted = [graded for finding in causes if (graded := config.apply_overrides(run, finding))]
    wanted.sort(key=_gravest_first)
    withheld.sort(key=_gravest_first)
    ignored, paths = len(causes) - len(wanted), [good.path for good in against]
    return CheckResult(
        wanted, applied, skipped, ignored, paths, baseline.notes, withheld, _shortfall(run)
    )


def require_none_withheld(run: Run, verdict: CheckResult) -> None:
    """Before saying that all is well."""
    if verdict.withheld_alarms:
        first = verdict.withheld_alarms[0]
        raise TraceError(
            f"{run.path} has a gap in step {first.step}, so {first.rule} can be neither "
            "confirmed nor ruled out"
        )


def _gravest_first(finding: Finding) -> tuple[int, int]:
    return list(Severity).index(finding.severity), finding.step


def _shortfall(run: Run) -> str:
    if run.damage:
        return "The trace is damaged."
    for rank in run.ranks.values():
        if rank.why_recording_stopped or rank.of_kind(Kind.GAP):
            return "The trace has a gap."
    return ""


def _why_not_applied(run: Run, rule: Rule, faults: Sequence[Fault], doubtful: list[Fault]) -> str:
    """Empty if the rule has found something for certain, or had all that it needs to."""
    if len(faults) > len(doubtful):
        return ""
    if doubtful:
        return f"step {doubtful[0].step} looks faulty, but its trace has a gap"
    if reason := failed_probe_reason(run, rule):
        return reason
    for need in rule.silence_needs:
        if reason := need(run):
            return reason
    return ""


def _summaries_for(rules: Iterable[str]) -> Iterator[RankSummary[Any]]:
    """Those of these rules' files, and those that all rules share."""
    files = {f".rules.{name.replace('-', '_')}" for name in rules}
    for (module, _), summary in sorted(RankSummary.all.items()):
        if module in files or not module.startswith(".rules."):
            yield summary


def _lack(run: Run, rule: Rule) -> str | None:
    return next(filter(None, (need(run) for need in rule.needs)), None)


def _is_in_all(good_runs: Sequence[Run], rule: Rule) -> bool:
    """A fault that the good runs have too explains no difference from them."""
    return all(not _lack(run, rule) and any(rule.check(run)) for run in good_runs)


def _under_their_causes(findings: list[Finding], rules: dict[str, Rule]) -> list[Finding]:
    """A finding that another explains becomes an effect of that one."""
    ordered = sorted(findings, key=lambda finding: finding.step)
    effects: dict[int, list[Finding]] = {index: [] for index in range(len(ordered))}
    for index, effect in reversed(list(enumerate(ordered))):
        for other in effects:
            if other != index and _explains(ordered[other], effect, rules[effect.rule]):
                effects[other] += [effect, *effects.pop(index)]
                break
    return [
        replace(ordered[index], effects=sorted(found, key=lambda effect: effect.step))
        for index, found in effects.items()
    ]


def _explains(cause: Finding, effect: Finding, rule: Rule) -> bool:
    return (
        cause.rule in rule.explained_by
        and cause.step <= effect.step
        and (cause.is_alarm or not effect.is_alarm)
        and not set(cause.ranks).isdisjoint(effect.ranks)
    )


def _merged(faults: Iterable[Fault]) -> list[Fault]:
    merged: dict[object, Fault] = {}
    for fault in faults:
        key = (fault.step, fault.message, tuple(fault.sites), tuple(fault.tensors))
        first = merged.get(key, fault)
        ranks, blame = {*first.ranks, *fault.ranks}, {*first.blame, *fault.blame}
        merged[key] = replace(first, ranks=sorted(ranks), blame=sorted(blame))
    return list(merged.values())


def _finding(rule: Rule, fault: Fault) -> Finding:
    by_line = {site.location[:2]: site for site in reversed(fault.sites)}
    sites = [site for site in fault.sites if by_line[site.location[:2]] is site]
    values = {each.name: getattr(fault, each.name) for each in fields(Fault)}
    values |= {"severity": fault.severity or rule.severity, "sites": with_callers(sites)}
    return Finding(**values, rule=rule.name, category=rule.category)
