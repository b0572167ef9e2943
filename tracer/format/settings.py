"""The options of `trace record` that decide how much is recorded, and their parsing.

`ranktrace.record()` takes the same options. They are stored with each launch, so the names of the
fields are keys on disk.
"""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ranktrace._tracer.format.errors import TraceError

LEVELS = ("step", "module", "op")
COLLECTIVES = "collectives"
KEEPABLE = ("weights", "grads", "inputs", "activations", "optimizer", COLLECTIVES)

_SMALLEST_SIZE_LIMIT = 10**6  # bytes
_FREE_SPACE_DIVISOR = 4  # by default a run leaves three quarters of the free disk to the job
_HEADROOM_DIVISOR = 8
_SIZE = re.compile(
    r"(?P<number>[0-9]+(?:\.[0-9]*)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?", re.IGNORECASE
)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_STEP_RANGE = re.compile(r"(?P<single>[0-9]+)|(?P<start>[0-9]*):(?P<stop>[0-9]*)")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


@dataclass(frozen=True)
class RecordingSettings:
    """How much a recording holds."""

    level: str = "step"
    steps: list[list[int | None]] = field(default_factory=list)  # [start, stop); none means all
    match: list[str] = field(default_factory=list)  # patterns for the paths of modules
    keep: list[str] = field(default_factory=list)  # what is stored whole; see KEEPABLE
    snapshot_every: int | None = None  # None: as often as 1% of the time allows; 0: never
    max_size: int = 50 * 10**9  # bytes, for all the ranks of one command
    deterministic: bool = False
    max_size_is_default: bool = False  # then it leaves out snapshots, which go by the free space

    @property
    def usable_size(self) -> int:
        """The part of `max_size` that is filled. The rest takes the writes between two checks."""
        return self.max_size - self.max_size // _HEADROOM_DIVISOR

    def covers(self, step: int) -> bool:
        """Return whether the deeper levels and `keep` apply to a step."""
        if not self.steps:
            return True
        for start, stop in self.steps:
            if (start or 0) <= step and (stop is None or step < stop):
                return True
        return False

    @property
    def snapshot_steps(self) -> set[int]:
        """The steps that need a snapshot, so that one rank can replay them from kept results."""
        if COLLECTIVES not in self.keep:
            return set()
        return {start for start, _ in self.steps if start}

    def matches(self, module: str) -> bool:
        """Return whether a module's path, or that of a module around it, fits `--match`."""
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
    """Check the options as the user typed them, and fill in the defaults."""
    kept = parse_keep(keep)
    patterns = _parse_patterns(match)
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
    return RecordingSettings(
        level=level,
        steps=_parse_steps(steps),
        match=patterns,
        keep=kept,
        snapshot_every=snapshot_every,
        max_size=_size_limit(max_size, free_bytes),
        deterministic=deterministic,
        max_size_is_default=max_size is None,
    )


def parse_keep(keep: str | Iterable[str] | None) -> list[str]:
    """Return the distinct words of `--keep`, which may be given several times and with commas."""
    if keep is None:
        return []
    words = _split_at_commas(keep if isinstance(keep, str) else ",".join(keep))
    for word in words:
        if word not in KEEPABLE:
            raise TraceError(f"cannot keep '{word}'; choose from {', '.join(KEEPABLE)}")
    return words


def format_size(size: float) -> str:
    """Return a number of bytes with three digits and a decimal unit, such as `1.25 MB`."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:  # more would be rounded to four digits
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _split_at_commas(text: str) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    return list(dict.fromkeys(filter(None, words)))


def _parse_patterns(match: Iterable[str]) -> list[str]:
    """Split each `--match` at its commas. A comma inside [] or {} belongs to the pattern."""
    patterns = []
    for text in match:
        patterns += [pattern.strip() for pattern in _COMMA_OUTSIDE_BRACKETS.split(text)]
    if "" in patterns:
        raise TraceError("--match has an empty pattern")
    return patterns


def _parse_steps(steps: str | int | None) -> list[list[int | None]]:
    if steps is None:
        return []
    words = _split_at_commas(str(steps)) or [""]  # an empty option is refused like a wrong one
    return [_parse_step_range(word) for word in words]


def _parse_step_range(text: str) -> list[int | None]:
    match = _STEP_RANGE.fullmatch(text)
    if not match:
        raise TraceError(f"'{text}' is no step or range of steps, such as 100 or 100:110")
    if match["single"]:
        step = int(match["single"])
        return [step, step + 1]
    start = int(match["start"] or 0)
    if not match["stop"]:
        return [start, None]
    stop = int(match["stop"])
    if stop <= start:
        raise TraceError(f"the range {text} holds no step; it ends before step {stop}")
    return [start, stop]


def _size_limit(max_size: str | int | None, free_bytes: int) -> int:
    if max_size is None:
        default = min(RecordingSettings.max_size, free_bytes // _FREE_SPACE_DIVISOR)
        return max(default, _SMALLEST_SIZE_LIMIT)
    match = _SIZE.fullmatch(str(max_size).strip())
    if not match:
        raise TraceError(f"'{max_size}' is no size, such as 500MB or 20GB")
    base = 1024 if match["binary"] else 1000
    power = _POWERS[(match["prefix"] or "").lower()]
    size = int(float(match["number"]) * base**power)
    if size < _SMALLEST_SIZE_LIMIT:
        raise TraceError(f"a run cannot be held to {format_size(size)}; the least is 1MB")
    return size
