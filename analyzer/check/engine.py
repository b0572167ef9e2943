"""`check` applies the rules to one attempt of a run, and turns their faults into findings.

For each rule it sees whether the trace has what the rule needs, runs the rule, and withholds the
faults that a gap in the trace puts in doubt. Then it files each finding under the one that caused
it, applies the user's settings, and sorts the result.
"""

from collections.abc import Iterable, Sequence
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
from ranktrace._analyzer.check.rule import Need, Rule
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.cache import RankSummary
from ranktrace._analyzer.trace.run import Run, require_undamaged
from ranktrace._analyzer.trace.sites import Site, with_callers
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._analyzer.workers.indexing import index_ranks
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind

_RULE_MODULE_PREFIX = "ranktrace._analyzer.rules."


class SkippedRule(NamedTuple):
    """A rule that could not judge the run, and why."""

    rule: str
    reason: str


@dataclass(frozen=True)
class CheckResult:
    """What `check` found in one attempt of a run."""

    findings: list[Finding]  # the gravest first, then the earliest
    applied: list[str]  # names of rules
    skipped: list[SkippedRule]
    ignored: int = 0  # how many findings the user's settings or comments silence
    against: Sequence[Path] = ()  # the good runs
    notes: Sequence[str] = ()  # what limits the comparison with them
    withheld: Sequence[Finding] = ()  # findings that a gap in the trace puts in doubt
    shortfall: str = ""  # a sentence for the headline, if the trace is damaged or has a gap
    experiment_count: int = 0  # how many of the applied rules are experiments of `trace verify`

    @property
    def alarms(self) -> list[Finding]:
        """The findings that are warnings or errors."""
        return [finding for finding in self.findings if finding.is_alarm]

    @property
    def withheld_alarms(self) -> list[Finding]:
        """The withheld findings that are warnings or errors."""
        return [finding for finding in self.withheld if finding.is_alarm]

    @property
    def skipped_by_reason(self) -> dict[str, list[str]]:
        """The names of the skipped rules, grouped by the reason."""
        rules: dict[str, list[str]] = {}
        for rule, reason in self.skipped:
            rules.setdefault(reason, []).append(rule)
        return rules


class _RuleOutcome(NamedTuple):
    """What came of applying one rule."""

    certain: list[Fault]
    doubtful: list[Fault]  # a gap in the trace may be what makes these look faulty
    skip_reason: str | None  # None if the rule counts as applied


def check(
    run: Run,
    config: CheckConfig | None = None,
    against: Sequence[Run] = (),
    executor: Executor | None = None,
) -> CheckResult:
    """Apply the rules that `config` selects to a run.

    `against` are good runs of the same training; one of another model raises a `TraceError`. With
    an executor, workers read the ranks, and this process holds only their indexes and summaries.
    """
    config = config or CheckConfig()
    rules = {rule.name: rule for rule in config.select_rules(all_rules())}
    if executor:
        index_ranks(run, executor, _summaries_for(rules), for_comparison=True)
    baseline = Baseline(run, against)

    applied: list[str] = []
    skipped: list[SkippedRule] = []
    findings: list[Finding] = []
    withheld: list[Finding] = []
    evidence: dict[str, ChangeEvidence] = {}
    for rule in rules.values():
        outcome = _apply(rule, run, baseline)
        if outcome.skip_reason:
            skipped.append(SkippedRule(rule.name, outcome.skip_reason))
        else:
            applied.append(rule.name)
        findings += [_to_finding(rule, fault) for fault in outcome.certain]
        withheld += [_to_finding(rule, fault) for fault in outcome.doubtful]
        for fault in outcome.certain + outcome.doubtful:
            if isinstance(fault, Change):
                evidence[rule.name] = fault.evidence

    causes = _root_causes(findings, evidence, rules, against)
    reported = _as_configured(causes, run, config)
    return CheckResult(
        findings=reported,
        applied=applied,
        skipped=skipped,
        ignored=len(causes) - len(reported),
        against=[good.path for good in against],
        notes=baseline.notes,
        withheld=_as_configured(withheld, run, config),
        shortfall=_shortfall(run),
        experiment_count=sum(rules[name].is_experiment for name in applied),
    )


def require_conclusive(checked: Sequence[tuple[Run, CheckResult]], *good_runs: Run) -> None:
    """Raise a `TraceError` if damage or a gap may hide a fault, so that silence proves nothing."""
    require_undamaged(*(run for run, _ in checked), *good_runs)
    for run, result in checked:
        if result.withheld_alarms:
            first = result.withheld_alarms[0]
            raise TraceError(
                f"{run.path} has a gap in step {first.step}, so {first.rule} can be neither "
                "confirmed nor ruled out"
            )


def _summaries_for(rule_names: Iterable[str]) -> list[RankSummary[Any]]:
    """Return the summaries in these rules' modules, and those outside any rule's module."""
    modules = {_RULE_MODULE_PREFIX + name.replace("-", "_") for name in rule_names}
    summaries = []
    for (module, _), summary in sorted(RankSummary.registry.items()):
        if module in modules or not module.startswith(_RULE_MODULE_PREFIX):
            summaries.append(summary)
    return summaries


def _apply(rule: Rule, run: Run, baseline: Baseline) -> _RuleOutcome:
    unmet_need = (
        baseline.skip_reason(rule) if rule.needs_good_run else _why_rule_cannot_run(rule, run)
    )
    if unmet_need:
        return _RuleOutcome([], [], unmet_need)

    faults = baseline.changes(rule) if rule.needs_good_run else _merge_across_ranks(rule.check(run))
    certain: list[Fault] = []
    doubtful: list[Fault] = []
    for fault in faults:
        if is_affected_by_gap(run, rule, fault):
            doubtful.append(fault)
        else:
            certain.append(fault)

    if certain:
        skip_reason = None
    elif doubtful:
        skip_reason = f"step {doubtful[0].step} looks faulty, but its trace has a gap"
    else:
        # Finding nothing means something only if the rule had all of its evidence.
        skip_reason = failed_probe_reason(run, rule) or _first_unmet(rule.silence_needs, run)
    return _RuleOutcome(certain, doubtful, skip_reason)


def _why_rule_cannot_run(rule: Rule, run: Run) -> str | None:
    unmet_need = _first_unmet(rule.needs, run)
    if unmet_need and unmet_need != needs.ONE_RANK:
        # What a failed probe did not record may well have happened.
        return failed_probe_reason(run, rule) or unmet_need
    return unmet_need


def _first_unmet(requirements: Iterable[Need], run: Run) -> str | None:
    for need in requirements:
        if reason := need(run):
            return reason
    return None


def _merge_across_ranks(faults: Iterable[Fault]) -> list[Fault]:
    """Make one fault of those that differ only in their ranks."""
    merged: dict[object, Fault] = {}
    for fault in faults:
        key = (fault.step, fault.message, tuple(fault.sites), tuple(fault.tensors))
        first = merged.get(key, fault)
        ranks = sorted({*first.ranks, *fault.ranks})
        blame = sorted({*first.blame, *fault.blame})
        merged[key] = replace(first, ranks=ranks, blame=blame)
    return list(merged.values())


def _to_finding(rule: Rule, fault: Fault) -> Finding:
    values = {field.name: getattr(fault, field.name) for field in fields(Fault)}
    values["severity"] = fault.severity or rule.severity
    values["sites"] = with_callers(_first_site_of_each_line(fault.sites))
    return Finding(**values, rule=rule.name, category=rule.category)


def _first_site_of_each_line(sites: Sequence[Site]) -> list[Site]:
    by_line: dict[tuple[str, int], Site] = {}
    for site in sites:
        by_line.setdefault((site.location.file, site.location.line), site)
    return list(by_line.values())


def _root_causes(
    findings: list[Finding],
    evidence: dict[str, ChangeEvidence],
    rules: dict[str, Rule],
    good_runs: Sequence[Run],
) -> list[Finding]:
    """Return the findings that no other explains, each with those that it explains as effects."""
    own = [finding for finding in findings if not rules[finding.rule].needs_good_run]
    changes = [finding for finding in findings if rules[finding.rule].needs_good_run]
    causes = _nest_under_causes(own, rules)
    if not changes:
        return causes
    # A fault that the good runs have too explains no difference from them.
    new_causes = [cause for cause in causes if not _fires_in_all(rules[cause.rule], good_runs)]
    return causes + unexplained_changes(changes, evidence, new_causes, rules)


def _fires_in_all(rule: Rule, runs: Sequence[Run]) -> bool:
    return all(not _first_unmet(rule.needs, run) and any(rule.check(run)) for run in runs)


def _nest_under_causes(findings: list[Finding], rules: dict[str, Rule]) -> list[Finding]:
    ordered = sorted(findings, key=lambda finding: finding.step)
    # The findings that are still on their own, by their index, each with its effects so far.
    effects: dict[int, list[Finding]] = {index: [] for index in range(len(ordered))}
    for index in reversed(range(len(ordered))):
        finding = ordered[index]
        for other in effects:
            if other != index and _explains(ordered[other], finding, rules):
                effects[other] += [finding, *effects.pop(index)]
                break

    causes = []
    for index, found in effects.items():
        causes.append(replace(ordered[index], effects=sorted(found, key=lambda each: each.step)))
    return causes


def _explains(cause: Finding, effect: Finding, rules: dict[str, Rule]) -> bool:
    comes_first = cause.rule in rules[effect.rule].explained_by and cause.step <= effect.step
    return (
        (comes_first or effect.rule in rules[cause.rule].explains)
        and (cause.is_alarm or not effect.is_alarm)
        and not set(cause.ranks).isdisjoint(effect.ranks)
    )


def _as_configured(findings: list[Finding], run: Run, config: CheckConfig) -> list[Finding]:
    """Apply the user's settings and comments, and put the gravest and then the earliest first."""
    kept = []
    for finding in findings:
        configured = config.apply_overrides(run, finding)
        if configured is not None:
            kept.append(configured)
    return sorted(kept, key=lambda finding: (list(Severity).index(finding.severity), finding.step))


def _shortfall(run: Run) -> str:
    if run.damage:
        return "The trace is damaged."
    for rank in run.ranks.values():
        if rank.why_recording_stopped or rank.of_kind(Kind.GAP):
            return "The trace has a gap."
    if any(rank.reduced_stretches for rank in run.ranks.values()):
        return "Weights and gradients were read in few steps."
    return ""
