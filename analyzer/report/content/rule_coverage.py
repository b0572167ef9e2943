"""Says what a check looked at and what it skipped, without which "no findings" means little."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.rules import all_rules
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.vocabulary import Kind

_TOPIC_TITLES = {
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
_USER_RULES_TITLE = "Your own rules"
_COUNTED_CALLS = {
    Kind.FORWARD: "forward pass",
    Kind.BACKWARD: "backward pass",
    Kind.COLLECTIVE: "collective call",
}


class RuleTopic(NamedTuple):
    """The applied rules of one category."""

    title: str
    rules: dict[str, str]  # by each rule's name, the fault that it looks for
    findings: int


class RuleCoverage(NamedTuple):
    """The content of a report's section "What was examined"."""

    evidence: str  # what the trace holds, such as `48 forward passes and 48 updates`
    topics: list[RuleTopic]
    skipped: dict[str, list[str]]  # the names of rules, by the reason for skipping them


def rule_coverage(run: Run, result: CheckResult) -> RuleCoverage:
    """Return what a check had to go on, and its rules grouped by topic."""
    titles = {rule.name: _TOPIC_TITLES[rule.category] for rule in all_rules()}
    summaries = {rule.name: rule.summary for rule in all_rules()}

    rules_by_topic: dict[str, dict[str, str]] = defaultdict(dict)
    for name in result.applied:
        rules_by_topic[titles.get(name, _USER_RULES_TITLE)][name] = summaries.get(name, "")
    findings_by_topic: Counter[str] = Counter()
    for finding in result.findings:
        for each in (finding, *finding.effects):
            findings_by_topic[titles.get(each.rule, _USER_RULES_TITLE)] += 1

    topics = []
    for title in (*_TOPIC_TITLES.values(), _USER_RULES_TITLE):
        if title in rules_by_topic:
            topics.append(RuleTopic(title, rules_by_topic[title], findings_by_topic[title]))
    return RuleCoverage(_describe_evidence(run), topics, result.skipped_by_reason)


def _describe_evidence(run: Run) -> str:
    ranks = run.ranks.values()
    counts = {}
    for kind, noun in _COUNTED_CALLS.items():
        counts[noun] = sum(len(rank.of_kind(kind)) for rank in ranks)
    counts["update"] = sum(len(rank.updates) for rank in ranks)
    counts["tensor fingerprint"] = sum(rank.file.tables.length("tensors") for rank in ranks)
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    return some_of(parts, len(parts)) or "no training"
