"""What a check looked at and what it left out, without which its silence would mean nothing."""

from collections import Counter
from typing import NamedTuple

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.vocabulary import Kind

_TOPICS = {
    Category.REPLICA: "Agreement between ranks",
    Category.SYNC: "Gradient synchronisation",
    Category.COLLECTIVE: "Collectives, hangs and crashes",
    Category.UPDATE: "Updates and clipping",
    Category.SCHEDULE: "Learning rate and schedule",
    Category.PRECISION: "Mixed precision",
    Category.NUMERICS: "NaN and blow-ups",
    Category.LOSS: "The loss",
    Category.DATA: "Data and sampling",
    Category.MODE: "Train and eval mode",
    Category.CHECKPOINT: "Checkpoints",
    Category.DETERMINISM: "Randomness",
}
_OWN = "Your own rules"
_COUNTED = {
    Kind.FORWARD: "forward pass",
    Kind.BACKWARD: "backward pass",
    Kind.COLLECTIVE: "collective call",
}


class RuleTopic(NamedTuple):
    title: str
    rules: dict[str, str]  # those that were applied, each with the fault that it looks for
    findings: int


class RuleCoverage(NamedTuple):
    evidence: str
    topics: list[RuleTopic]
    skipped: dict[str, list[str]]  # rules, by reason


def rule_coverage(run: Run, verdict: CheckResult) -> RuleCoverage:
    known = {rule.name: (_TOPICS[rule.category], rule.summary) for rule in all_rules()}
    rules: dict[str, dict[str, str]] = {title: {} for title in [*_TOPICS.values(), _OWN]}
    for name in verdict.applied:
        title, summary = known.get(name, (_OWN, ""))
        rules[title][name] = summary
    every = (each for finding in verdict.findings for each in (finding, *finding.effects))
    found = Counter(known.get(each.rule, [_OWN])[0] for each in every)
    topics = [RuleTopic(title, each, found[title]) for title, each in rules.items() if each]
    return RuleCoverage(_evidence(run), topics, verdict.skipped_by_reason)


def _evidence(run: Run) -> str:
    ranks = run.ranks.values()
    counts = {noun: sum(len(r.of_kind(kind)) for r in ranks) for kind, noun in _COUNTED.items()}
    counts["update"] = sum(len(rank.updates) for rank in ranks)
    counts["tensor fingerprint"] = sum(rank.file.tables.length("tensors") for rank in ranks)
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    return some_of(parts, len(parts)) or "no training"
