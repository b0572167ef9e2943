"""How much a recording holds: the options of `trace record`."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ranktrace._tracer.format.errors import TraceError

LEVELS = ("step", "module", "op")
COLLECTIVES = "collectives"
KEEPABLE = ("weights", "grads", "inputs", "activations", "optimizer", COLLECTIVES)

_SMALLEST_SIZE = 10**6
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_STEPS = re.compile(r"([0-9]+)|([0-9]*):([0-9]*)")


@dataclass(frozen=True)
class RecordingSettings:
    level: str = "step"
    steps: list[list[int | None]] = field(default_factory=list)  # [start, stop); none means all
    match: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    snapshot_every: int | None = None  # None: as often as 1% of the time allows; 0: never
    max_size: int = 50 * 10**9  # bytes, for all the ranks of one command
    deterministic: bool = False

    def covers(self, step: int) -> bool:
        """Whether the deeper levels and `keep` apply to a step."""
        return not self.steps or any(
            (start or 0) <= step and (stop is None or step < stop) for start, stop in self.steps
        )

    @property
    def snapshot_steps(self) -> set[int]:
        """A rank replays alone from a snapshot at the start of the steps whose results it has."""
        return {start for start, _ in self.steps if start and COLLECTIVES in self.keep}

    def matches(self, module: str) -> bool:
        """Whether a module's path, or that of one that holds it, fits a pattern."""
        if not self.match:
            return True
        parts = module.split(".")
        paths = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        return any(fnmatch.filter(paths, pattern) for pattern in self.match)


def parse_settings(
    *,
    level: str | None = None,
    steps: str | int | None = None,
    match: Iterable[str] = (),
    keep: str | Iterable[str] | None = None,
    snapshot_every: int | None = None,
    max_size: str | int | None = None,
    deterministic: bool = False,
    free_bytes: int,
) -> RecordingSettings:
    """From what the user typed."""
    kept, patterns = parse_keep(keep), _patterns(match)
    if level is None:
        level = "module" if "activations" in kept else "step"
    if snapshot_every is not None and (type(snapshot_every) is not int or snapshot_every < 0):
        raise TraceError(f"snapshot_every is a number of steps from 0 up, not {snapshot_every!r}")
    if level not in LEVELS:
        raise TraceError(f"there is no level '{level}'; choose from {', '.join(LEVELS)}")
    if level == "step" and patterns:
        raise TraceError("--match narrows --level module or --level op, and neither is given")
    if level == "step" and steps is not None and not kept:
        raise TraceError("--steps narrows --level module, --level op or --keep, and none is given")
    windows = [] if steps is None else [_window(word) for word in _words(str(steps)) or [""]]
    size = (
        min(RecordingSettings.max_size, free_bytes // 4)
        if max_size is None
        else _size(str(max_size))
    )
    size = max(size, _SMALLEST_SIZE)
    return RecordingSettings(level, windows, patterns, kept, snapshot_every, size, deterministic)


def parse_keep(text: str | Iterable[str] | None) -> list[str]:
    kept = _words(text if text is None or isinstance(text, str) else ",".join(text))
    if unknown := [word for word in kept if word not in KEEPABLE]:
        raise TraceError(f"cannot keep '{unknown[0]}'; choose from {', '.join(KEEPABLE)}")
    return kept


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _words(text: str | None) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in (text or "").split(",") if word.strip()))


def _patterns(match: Iterable[str]) -> list[str]:
    """Each may be a list, as the other options take. A comma in [] or {} separates nothing."""
    patterns = []
    for text in match:
        patterns += [each.strip() for each in re.split(r",(?![^\[{]*[\]}])", text)]
    if "" in patterns:
        raise TraceError("--match has an empty pattern")
    return patterns


def _window(text: str) -> list[int | None]:
    if not (match := _STEPS.fullmatch(text)):
        raise TraceError(f"'{text}' is no step or range of steps, such as 100 or 100:110")
    if match[1]:
        return [int(match[1]), int(match[1]) + 1]
    start, stop = int(match[2] or 0), int(match[3]) if match[3] else None
    if stop is not None and stop <= start:
        raise TraceError(f"the range {text} holds no step; it ends before step {stop}")
    return [start, stop]


def _size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise TraceError(f"'{text}' is no size, such as 500MB or 20GB")
    power = " kmgt".index((match[2] or " ").lower())
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if size < _SMALLEST_SIZE:
        raise TraceError(f"a run cannot be held to {format_size(size)}; the least is 1MB")
    return size
