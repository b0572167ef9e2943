"""Takes out of a copied trace the numbers from which the job's random draws follow."""

import hashlib
from typing import Any

# A smaller seed is found by trying them all against the fingerprints, so hiding it gains nothing.
_LEAST_HIDDEN_SEED = 1 << 16


class SeedHider:
    """One serves a whole run, so that ranks that had the same seed still do."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, int] = {}

    def hide_in_details(self, details: Any) -> Any:
        """Return the same object if an event's details hold no seed to hide."""
        seed = details.get("seed") if isinstance(details, dict) else None
        if not isinstance(seed, int) or abs(seed) < _LEAST_HIDDEN_SEED:
            return details
        stand_in = self._stand_ins.setdefault(seed, -1 - len(self._stand_ins))
        return details | {"seed": stand_in, "seed_hidden": True}

    def hide_in_note(self, note: Any) -> Any:
        """Of a launch or a process. A replay needs some entropy, so it gets a one-way hash."""
        if not isinstance(note, dict):
            return note
        hidden = _with_other_entropy(note)
        if isinstance(note.get("founder"), dict):
            hidden["founder"] = _with_other_entropy(note["founder"])
        return hidden


def _with_other_entropy(facts: dict[str, Any]) -> dict[str, Any]:
    hidden = dict(facts)
    if facts.get("entropy"):
        hidden["entropy"] = hashlib.sha256(f"packed {facts['entropy']!a}".encode()).hexdigest()
    return hidden
