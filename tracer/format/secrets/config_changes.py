"""How two versions of a configuration file differ."""

import re
from typing import NamedTuple

from ranktrace._tracer.format.secrets.config_values import values_by_key
from ranktrace._tracer.format.secrets.credentials import PLACEHOLDER_PREFIX

_PLACEHOLDER = re.compile(rf"{PLACEHOLDER_PREFIX}[A-Z0-9_]+")


class ConfigChange(NamedTuple):
    key: str  # such as `optimizer.lr`
    before: str | None  # None if that version lacks the key
    after: str | None


def config_changes(before: str, after: str, file: str) -> list[ConfigChange]:
    """Both texts are without their secrets. Comments, layout and the order of keys do not count."""
    old, new = _settings(before, file), _settings(after, file)
    changes = []
    for key in old | new:
        if old.get(key) != new.get(key):
            changes.append(ConfigChange(key, old.get(key), new.get(key)))
    return changes


def _settings(text: str, file: str) -> dict[str, str]:
    settings = {}
    for key, values in values_by_key(text, file).items():
        # The name of a placeholder depends on which other secrets a process has seen.
        settings[key] = _PLACEHOLDER.sub("REDACTED", ", ".join(values))
    return settings
