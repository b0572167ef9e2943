"""The user's settings for `trace check`: which rules run, and which findings count how much.

`config_file.py` builds a `CheckConfig`, and the engine applies it. Findings can also be silenced by
a `# trace: ignore[...]` comment on their line.
"""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.locations import Location

# Group 1 is the list of names in brackets, if there is one.
_IGNORE_COMMENT = re.compile(
    r"\s*#\s*(?:rank)?trace\s*:\s*ignore(?:\s*\[([^\]]*)\])?", re.IGNORECASE
)


@dataclass(frozen=True)
class Override:
    """Ignores findings or changes their severity, for all tensors or only for some."""

    tensors: Sequence[str] = ()  # glob patterns; none means every finding
    ignore: Sequence[str] = ()  # names of rules or categories
    severity: Mapping[str, Severity] = field(default_factory=dict)  # by rule or category

    def applies_to(self, finding: Finding) -> bool:
        """Return whether all of a finding's tensors match the patterns, or there is no pattern."""
        if not self.tensors:
            return True
        if not finding.tensors:
            return False
        return all(matches_any(name, self.tensors) for name in finding.tensors)

    def severity_of(self, finding: Finding) -> Severity:
        """Return the severity set for a finding's rule, else for its category, else its own."""
        return (
            self.severity.get(finding.rule)
            or self.severity.get(finding.category)
            or finding.severity
        )


@dataclass(frozen=True)
class CheckConfig:
    """All settings of one check. The default runs every built-in rule and changes no finding."""

    select: Sequence[str] = ()  # names of rules or categories; none means all
    overrides: Sequence[Override] = ()  # later ones win
    own_rules: Sequence[Rule] = ()  # from `--rules` and from the `[expect]` table

    def select_rules(self, rules: Iterable[Rule]) -> list[Rule]:
        """Return the rules to run.

        Ignored rules still run. Otherwise the effects of their findings would show in their place.
        """
        selected = [rule for rule in rules if self.is_selected(rule)]
        return selected + list(self.own_rules)

    def apply_overrides(self, run: Run, finding: Finding) -> Finding | None:
        """Return a finding with the severity that the user wants, or None if it is ignored."""
        for override in self.overrides:
            if not override.applies_to(finding):
                continue
            if _is_named_in(finding, override.ignore):
                return None
            finding = replace(finding, severity=override.severity_of(finding))
        if _is_ignored_by_comment(run, finding):
            return None
        return finding

    def is_selected(self, rule: Rule) -> bool:
        """Return whether `select` lets a built-in rule or an experiment run."""
        return not self.select or rule.name in self.select or rule.category in self.select


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a name matches one of some glob patterns."""
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def ignore_comments(source: str) -> dict[str, str]:
    """Return a file's ignore comments by line number. A pack without source keeps only these."""
    comments = {}
    for number, line in enumerate(source.split("\n"), start=1):
        if comment := _IGNORE_COMMENT.search(line):
            comments[str(number)] = comment[0].strip()
    return comments


def _is_named_in(finding: Finding, names: Sequence[str]) -> bool:
    return finding.rule in names or finding.category in names


def _is_ignored_by_comment(run: Run, finding: Finding) -> bool:
    for location, _ in finding.sites:
        comment = _IGNORE_COMMENT.search(_latest_text(run, location))
        if comment is None:
            continue
        if comment[1] is None:
            return True  # without brackets it ignores every rule
        if _is_named_in(finding, [name.strip() for name in comment[1].split(",")]):
            return True
    return False


def _latest_text(run: Run, location: Location) -> str:
    """Return a line as it is on disk now, if it can be found again, and else as it was recorded.

    The user may have added the comment after the recording, to a line that is otherwise the same.
    """
    packed_comments = (run.source(location.file) or {}).get("comments", {})
    recorded = run.source_line(location) or str(packed_comments.get(str(location.line), ""))
    code = _without_comment(recorded)
    if not code:
        return recorded
    lines = run.current_lines(location.file)
    same_code = [line for line in lines if _without_comment(line.strip()) == code]
    return same_code[0] if len(same_code) == 1 else recorded


def _without_comment(line: str) -> str:
    return _IGNORE_COMMENT.split(line)[0]
