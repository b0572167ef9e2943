"""The messages between the `trace replay` process and the agent in each rank.

They are JSON files in one folder, which also works across nodes and through the sandbox. The
dataclasses' field names are the keys in those files. The agent imports this module inside training.
"""

import hashlib
import json
import math
import os
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from ranktrace._replay.result import ReplayMethod
from ranktrace._replay.verify.experiment import ExperimentsReport
from ranktrace._replay.watchers.records import NanOrigin, ObservedOp, TensorAccess

# DeepSpeed passes a variable on to other nodes only if its name has a prefix such as PYTHON.
FOLDER_VARIABLE = "PYTHON_RANKTRACE_REPLAY"
STEPS_VARIABLE = "PYTHON_RANKTRACE_FIRST_STEPS"  # after so many, `stop_early.py` halts a rank
# It also halts one whose step never ends, after more backward passes than jobs accumulate.
MAX_BACKWARDS_IN_A_STEP = 512
_FILES_READ = "reads"


class MailTopic(StrEnum):
    """What a file of the mailbox is about. The file's name is the topic and a rank's number."""

    CONFIG = "orders"  # to the agent: an AgentConfig
    CAPSULE = "capsule"  # to the agent: a CapsuleOrigin; the capsule is written beside it
    SINGLE_RANK = "alone"  # to the agent: a SingleRankConfig
    WEIGHTS = "weights"  # to the agent: a WeightsBeforeNan
    PROGRESS = "progress"  # from the agent: the number of its current step
    REPORT = "report"  # from the agent: an AgentReport
    HALTED = "halted"  # from `stop_early.py`: a HaltReport
    TO_DEBUGGER = "to-debugger"  # a pipe
    TO_USER = "to-user"  # a pipe


class EventOrdinal(NamedTuple):
    """Names an event by counting, as in "the third end of a forward pass since the snapshot".

    Sequence numbers would not do, since they depend on timing.
    """

    kind: str
    phase: int
    ordinal: int  # from 1


@dataclass(frozen=True)
class LoaderPosition:
    """How a splice fast-forwards a DataLoader. A pass is one iteration over the loader."""

    at: int  # the replay's pass that is redirected, as are all later ones
    first: int  # the recorded pass that it turns into
    skip: int  # the number of batches to skip at its start
    epochs: list[int | None]  # the sampler's epoch in that recorded pass, and in each later one


@dataclass(frozen=True)
class CheckpointSource:
    """Where one rank finds its state, if it starts from one of the job's own checkpoints."""

    mark: str  # the file that names the tensors
    is_own: bool  # False if that is rank 0's, because this rank saved nothing
    files: list[str]  # that may hold them, in the order in which to look


class ForwardShapes(NamedTuple):
    """The shapes of a recorded forward pass's tensors, by their names."""

    inputs: dict[str, list[int]]
    outputs: dict[str, list[int]]


@dataclass(frozen=True)
class SnapshotRoute:
    """How a rank gets to its snapshot. Steps are numbered as the recorder counts them."""

    method: ReplayMethod
    snapshot: str  # the file, or this rank's mark of a checkpoint
    step: int  # of the snapshot
    warm_up: int  # so many steps really run first
    checkpoint: CheckpointSource | None = None
    # For dry steps: each forward pass whose shapes differ from those of its module's last one.
    shapes: dict[str, ForwardShapes] = field(default_factory=dict)
    # For dry steps: give up if they turn out to take longer than this.
    seconds_allowed: float = math.inf
    # For dry steps: the step numbers that the recorder jumped over.
    passed_over: list[int] = field(default_factory=list)
    # For a splice: the position of each loader, and each update's learning rate for each group.
    passes: dict[str, LoaderPosition] = field(default_factory=dict)
    rates: list[list[Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "SnapshotRoute":
        """Read the message back. msgspec cannot be used inside training."""
        nested: dict[str, Any] = {
            "method": ReplayMethod(data["method"]),
            "shapes": {key: ForwardShapes(*each) for key, each in data["shapes"].items()},
            "passes": {key: LoaderPosition(**each) for key, each in data["passes"].items()},
        }
        if data["checkpoint"]:
            nested["checkpoint"] = CheckpointSource(**data["checkpoint"])
        return cls(**data | nested)


@dataclass(frozen=True)
class WatchOptions:
    """What the agent does during the replayed step."""

    ops: bool = True  # record every op, and trace NaN and Inf
    keep: list[str] = field(default_factory=list)  # as `--keep`
    tensors: list[str] = field(default_factory=list)  # list the ops that read or write these
    eager: bool = False  # turn `torch.compile` off, to see its ops
    fills_new_memory: bool = False  # with NaN, so that any read of uninitialised memory shows
    inputs: bool = False  # list what the script reads from outside, from its start
    experiments: list[str] = field(default_factory=list)  # of `trace verify`, by name
    taped_rank: int | None = None  # this rank writes a capsule
    debugged_rank: int | None = None  # this rank stops in pdb
    stop_after_op: int | None = None  # for pdb; None means at the start of the step


@dataclass(frozen=True)
class AgentConfig:
    """Everything that one rank's agent needs to know about the recording and the replay."""

    end: EventOrdinal | None  # the step's last event; None if this rank only serves the others
    last_step: int  # a rank that gets past this step has left the recorded course
    pauses: bool = False  # wait at the end, so as not to run on into the next step
    begin: EventOrdinal | None = None  # the last event before the step, if one is replayed
    shortcut: SnapshotRoute | None = None  # None for a re-run from the start
    watch: WatchOptions = field(default_factory=WatchOptions)
    snapshot_at: int | None = None  # take a new snapshot before this step
    is_grouped: bool = False  # the rank had a process group, so a process without one is not it
    is_edited: bool = False
    is_of_first_release: bool = False  # that release named wrappers, and counted steps differently
    until_step: int | None = None  # replaces `end` for an edited script, whose calls are unknown
    seeds: dict[str, list[int]] = field(default_factory=dict)  # that the script set, by generator
    threads: int | None = None
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # torch's, by step

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "AgentConfig":
        """Read the message back. msgspec cannot be used inside training."""
        nested: dict[str, Any] = {"watch": WatchOptions(**data["watch"])}
        if data["shortcut"]:
            nested["shortcut"] = SnapshotRoute.from_json(data["shortcut"])
        for name in ("begin", "end"):
            if data[name]:
                nested[name] = EventOrdinal(*data[name])
        return cls(**data | nested)


@dataclass(frozen=True)
class SingleRankConfig:
    """Tells a rank to run without its peers, on the collectives' results that were kept."""

    rank: int
    files: list[tuple[int, str]]  # each step, with the file that holds its results


@dataclass(frozen=True)
class WeightsBeforeNan:
    """Tells a rank to give the watched step the weights from which its recorded NaN came."""

    file: str  # of kept tensors
    hashes: list[int | None]  # that the trace has for each of them
    updates: int  # so many optimizer steps come before, within the step


@dataclass(frozen=True)
class ShortcutFailure:
    """Says that a rank did not get to its snapshot. The report's `shortfall` has the reason."""

    step: int  # that it got to, as the recorder counts
    is_snapshot_at_fault: bool = False  # and not the way there, so that another one may do
    seconds_needed: float | None = None  # for all dry steps, if it gave them up as too slow


@dataclass
class AgentReport:
    """What an agent has seen. It is sent once, at the end of the step or on a failure."""

    shortfall: str | None = None  # why the rank did not get to the end of the step
    shortcut_failure: ShortcutFailure | None = None
    tape_failure: str | None = None  # why no capsule was written
    origins: dict[str, NanOrigin] = field(default_factory=dict)  # by the role of the tensor reached
    unfinished: ObservedOp | None = None  # the op that began and never returned
    touches: list[TensorAccess] = field(default_factory=list)
    compiled: bool = False  # `torch.compile` has compiled something
    has_restored_weights: bool = False  # those of a WeightsBeforeNan
    experiments: ExperimentsReport | None = None
    events: int | None = None  # the sequence number at which the replay ends in the rank's trace


@dataclass(frozen=True)
class HaltReport:
    """Says that `stop_early.py` has halted a rank."""

    world_size: int
    has_made_its_steps: bool


class Mailbox(NamedTuple):
    """The folder of one attempt's messages."""

    folder: Path

    @property
    def files_read(self) -> Path:
        """The file that lists, with a NUL after each, the paths that the script has opened."""
        return self.folder / _FILES_READ

    def path(self, topic: MailTopic, rank: int) -> Path:
        """Return the file of a message to or from a rank."""
        return self.folder / f"{topic}{rank}"

    def capsule_path(self, rank: int) -> Path:
        """Return the file to which a rank writes its capsule."""
        return self.path(MailTopic.CAPSULE, rank).with_suffix(".h5")

    def checkpoint_alias(self, path: str) -> Path:
        """Return a second name for a checkpoint's file, which the script cannot hide or overwrite.

        It is an empty file where the sandbox lets the agent read the original by its own name.
        """
        return self.folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.checkpoint"

    def post(self, topic: MailTopic, rank: int, message: Any) -> None:
        """Write a dataclass or a plain value, so that no reader sees half of it."""
        path = self.path(topic, rank)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(message, default=vars))
        draft.rename(path)

    def read(self, topic: MailTopic, rank: int) -> Any:
        """Return a message as plain JSON, or None if it has not been posted."""
        try:
            return json.loads(self.path(topic, rank).read_text())
        except FileNotFoundError:
            return None

    def read_all(self, topic: MailTopic) -> list[Any]:
        """Return the message of each rank that has posted one."""
        paths = self.folder.glob(f"{topic}*[0-9]")  # a draft has a suffix
        return [json.loads(path.read_text()) for path in paths]

    def agent_config(self, rank: int) -> AgentConfig | None:
        """Return a rank's configuration, or None if the rank is not part of this attempt."""
        data = self.read(MailTopic.CONFIG, rank)
        return AgentConfig.from_json(data) if data else None
