"""Compares two versions of a configuration file, key by key. `diff` and `replay` report these."""

from typing import NamedTuple

from ranktrace._tracer.format.secrets.config_values import values_by_key
from ranktrace._tracer.format.secrets.redaction import PLACEHOLDER


class ConfigChange(NamedTuple):
    """One key whose value differs."""

    key: str  # such as `optimizer.lr`
    before: str | None  # None if that version lacks the key
    after: str | None


def config_changes(before: str, after: str, file: str) -> list[ConfigChange]:
    """Compare two redacted texts. Comments, layout and the order of keys do not count."""
    old = _comparable_values(before, file)
    new = _comparable_values(after, file)
    changes = []
    for key in old | new:
        if old.get(key) != new.get(key):
            changes.append(ConfigChange(key, old.get(key), new.get(key)))
    return changes


def _comparable_values(text: str, file: str) -> dict[str, str]:
    comparable = {}
    for key, values in values_by_key(text, file).items():
        # The name of a placeholder depends on which other secrets a process has seen.
        comparable[key] = PLACEHOLDER.sub("REDACTED", ", ".join(values))
    return comparable
