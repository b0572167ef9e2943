"""Hides the seeds and the entropy in a copy of a trace, since the job's random draws follow them.

`trace pack` uses this unless the pack has snapshots, which hold the generators' states anyway.
"""

import hashlib
from typing import Any

# A smaller seed is found by trying them all against the fingerprints, so hiding it gains nothing.
_LEAST_HIDDEN_SEED = 1 << 16


class SeedHider:
    """Replaces large seeds with -1, -2 and so on. Use one for a run, so equal seeds stay equal."""

    def __init__(self) -> None:
        self._replacements: dict[int, int] = {}

    def hide_in_details(self, details: Any) -> Any:
        """Return an event's details without their seed, or the same object if none is hidden."""
        seed = details.get("seed") if isinstance(details, dict) else None
        if not isinstance(seed, int) or abs(seed) < _LEAST_HIDDEN_SEED:
            return details
        replacement = self._replacements.setdefault(seed, -1 - len(self._replacements))
        return details | {"seed": replacement, "seed_hidden": True}

    def hide_in_note(self, note: Any) -> Any:
        """Return the note of a launch or a process with other entropy."""
        if not isinstance(note, dict):
            return note
        hidden = _with_other_entropy(note)
        if isinstance(note.get("founder"), dict):
            hidden["founder"] = _with_other_entropy(note["founder"])
        return hidden


def _with_other_entropy(note: dict[str, Any]) -> dict[str, Any]:
    """A replay needs some entropy, so it gets a one-way hash of the real one."""
    hidden = dict(note)
    if note.get("entropy"):
        hidden["entropy"] = hashlib.sha256(f"packed {note['entropy']!a}".encode()).hexdigest()
    return hidden
