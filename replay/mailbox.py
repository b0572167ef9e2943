"""What the supervisor tells each rank's agent, and what it hears back: JSON files in one folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FOLDER_VARIABLE = "PYTHON_RANKTRACE_REPLAY"  # DeepSpeed passes only such names on to other nodes
DRY, SPLICE, RERUN = "dry-steps", "splice", "rerun"
# Topics and files of the mailbox.
READS, CAPSULE, TO_DEBUGGER, TO_USER = "reads", "capsule", "to-debugger", "to-user"
ALONE = "alone"

Sighting = dict[str, Any]  # an op, as an agent reports it


class Moment(NamedTuple):
    """The record after which something is due. Sequence numbers would depend on timing."""

    kind: str
    phase: int
    ordinal: int  # among the records of that kind and phase since the snapshot, from 1


@dataclass(frozen=True)
class Shortcut:
    """Steps are the recorder's own count."""

    method: str
    snapshot: str
    step: int  # of the snapshot
    warm_up: int  # so many steps really run first
    shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # of outputs, by place
    passed_over: list[int] = field(default_factory=list)  # counts that dry steps cannot tell
    passes: dict[str, dict[str, Any]] = field(default_factory=dict)  # by stream, for a splice
    rates: list[list[Any]] = field(default_factory=list)  # of each update's groups, for a splice


@dataclass(frozen=True)
class Watch:
    """What to do in the replayed step."""

    ops: bool = True
    keep: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)  # note the ops that touch these
    eager: bool = False  # turn `torch.compile` off, to see its ops
    inputs: bool = False  # list what the script reads from outside, from its start
    taped_rank: int | None = None
    debugged_rank: int | None = None
    stop_after_op: int | None = None  # for the debugger; None means at the start of the step


@dataclass(frozen=True)
class Orders:
    end: Moment | None  # None: this rank only serves the others
    last_step: int  # a rank that gets past it has gone astray
    pauses: bool = False  # at the end, so as not to run on into the next step
    begin: Moment | None = None  # of the replayed step; None if that is where the replay begins
    shortcut: Shortcut | None = None
    watch: Watch = field(default_factory=Watch)
    snapshot_at: int | None = None
    is_grouped: bool = False  # so a process without a group is not this rank
    is_edited: bool = False
    is_of_first_release: bool = False  # which named wrappers, and counted steps differently
    until_step: int | None = None  # stands for `end`, where the calls are not known
    seeds: dict[str, list[int]] = field(default_factory=dict)  # that it set, by generator
    threads: int | None = None
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # torch's, by step

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Orders":
        parts: dict[str, Any] = {
            "watch": Watch(**data["watch"]),
            "shortcut": data["shortcut"] and Shortcut(**data["shortcut"]),
            **{name: data[name] and Moment(*data[name]) for name in ("end", "begin")},
        }
        return cls(**data | parts)


class Mailbox(NamedTuple):
    folder: Path

    def send_orders(self, rank: int, orders: Orders) -> None:
        self.post("orders", rank, asdict(orders))

    def orders(self, rank: int) -> Orders | None:
        data = self.read("orders", rank)
        return data and Orders.from_json(data)

    def post(self, topic: str, rank: int, message: Any) -> None:
        draft = self.path(topic, rank).with_suffix(".tmp")
        draft.write_text(json.dumps(message))
        draft.rename(self.path(topic, rank))

    def read(self, topic: str, rank: int) -> Any:
        try:
            return json.loads(self.path(topic, rank).read_text())
        except FileNotFoundError:
            return None

    def path(self, topic: str, rank: int) -> Path:
        return self.folder / f"{topic}{rank}"
