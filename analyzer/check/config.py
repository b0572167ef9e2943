"""The user's own expectations: which rules apply, how grave each is, and what must hold."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.trace.run import Run

_COMMENT = re.compile(r"\s*#\s*(?:rank)?trace\s*:\s*ignore(?:\s*\[([^\]]*)\])?", re.IGNORECASE)


@dataclass(frozen=True)
class Override:
    """Applies to a finding if all its tensors fit one of the patterns, or if there is none."""

    tensors: Sequence[str] = ()
    ignore: Sequence[str] = ()  # names of rules or categories
    severity: Mapping[str, Severity] = field(default_factory=dict)

    def covers(self, finding: Finding) -> bool:
        fitting = [name for name in finding.tensors if matches_any(name, self.tensors)]
        return not self.tensors or 0 < len(fitting) == len(finding.tensors)


@dataclass(frozen=True)
class CheckConfig:
    select: Sequence[str] = ()  # none means all
    overrides: Sequence[Override] = ()  # later ones win
    own_rules: Sequence[Rule] = ()

    def select_rules(self, rules: Iterable[Rule]) -> list[Rule]:
        """An ignored rule still runs, or the effects of its findings would show in their place."""
        chosen = [rule for rule in rules if not self.select or _is_named(rule, self.select)]
        return chosen + list(self.own_rules)

    def apply_overrides(self, run: Run, finding: Finding) -> Finding | None:
        """None if it is to be ignored."""
        for override in self.overrides:
            if override.covers(finding):
                if finding.rule in override.ignore or finding.category in override.ignore:
                    return None
                severity = override.severity.get(finding.rule) or override.severity.get(
                    finding.category
                )
                finding = replace(finding, severity=severity or finding.severity)
        return None if _is_silenced_by_comment(run, finding) else finding


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def ignore_comments(source: str) -> dict[str, str]:
    """By line. They stay when a run is packed without its source."""
    matches = enumerate(map(_COMMENT.search, source.split("\n")), start=1)
    return {str(line): match[0].strip() for line, match in matches if match}


def _is_named(rule: Rule, names: Sequence[str]) -> bool:
    return rule.name in names or rule.category in names


def _is_silenced_by_comment(run: Run, finding: Finding) -> bool:
    """The comment may have been added since the recording, to a line that is otherwise the same."""
    for location, _ in finding.sites:
        comments = (run.source(location.file) or {}).get("comments", {})
        recorded = run.source_line(location) or str(comments.get(str(location.line), ""))
        code = _COMMENT.split(recorded)[0]
        current = [
            line
            for line in run.current_lines(location.file)
            if code and _COMMENT.split(line.strip())[0] == code
        ]
        for match in filter(
            None, map(_COMMENT.search, current if len(current) == 1 else [recorded])
        ):
            names = [name.strip() for name in (match[1] or "").split(",")]
            if match[1] is None or finding.rule in names or finding.category in names:
                return True
    return False
