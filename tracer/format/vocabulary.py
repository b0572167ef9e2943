"""The words that probes write and the analyzer reads. docs/format.md lists each one's details."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum
from typing import Any


class Phase(IntEnum):
    INSTANT = 0
    BEGIN = 1
    END = 2


class Kind(StrEnum):
    """What happened."""

    LOADER_PASS = "loader_pass"
    BATCH = "batch"
    FORWARD = "forward"
    BACKWARD = "backward"
    GRAPH = "graph"
    FRAMEWORK_BACKWARD = "framework_backward"
    OPTIMIZER_STEP = "optimizer_step"
    ZERO_GRAD = "zero_grad"
    CLIP = "clip"
    FRAMEWORK_CLIP = "framework_clip"
    SCHEDULER_STEP = "scheduler_step"
    FRAMEWORK_SCHEDULER_STEP = "framework_scheduler_step"
    SCALE_LOSS = "scale_loss"
    UNSCALE = "unscale"
    SCALER_STEP = "scaler_step"
    SCALER_UPDATE = "scaler_update"
    COLLECTIVE = "collective"
    WAIT = "wait"
    PROGRESS = "progress"
    NO_SYNC = "no_sync"
    DDP_WRAP = "ddp_wrap"
    DDP_FORWARD = "ddp_forward"
    MODEL = "model"
    OPTIMIZER = "optimizer"
    SCHEDULER = "scheduler"
    SCALER = "scaler"
    SAMPLER = "sampler"
    PARAMETERS_CHANGED = "parameters_changed"
    CONVERT = "convert"
    MODE = "mode"
    AUTOCAST_KEPT = "autocast_kept"
    SEED = "seed"
    DRAW = "draw"
    TAKE_STATE = "take_state"
    LOAD_STATE = "load_state"
    SAVE_FILE = "save_file"
    LOAD_FILE = "load_file"
    WARNING = "warning"
    SETTINGS = "settings"
    MODULE = "module"
    MODULE_BACKWARD = "module_backward"
    OP = "op"
    LOG = "log"
    STEP_MARK = "step_mark"
    PAUSE = "pause"
    SNAPSHOT = "snapshot"
    RESTORE = "restore"
    WATCH = "watch"
    BLACK_BOX = "black_box"
    STALL = "stall"
    EXCEPTION = "exception"
    EXIT = "exit"
    GAP = "gap"


class CollectiveProgress(StrEnum):
    """How far a device is with a collective that was queued."""

    REACHED = "reached"
    DONE = "done"


class Role(StrEnum):
    """What a tensor was to the event at which it was read. Listed in the order of a step."""

    LOADED = "loaded"
    RNG_BEFORE = "rng_before"
    BATCH = "batch"
    PLAIN_BATCH = "plain_batch"  # hashes of what is no tensor, such as strings and numbers
    WEIGHT = "weight"
    BUFFER = "buffer"
    INPUT = "input"
    PLAIN_INPUT = "plain_input"
    SAMPLE = "sample"
    INNER_INPUT = "inner_input"
    INNER_OUTPUT = "inner_output"
    OUTPUT = "output"
    LOGGED = "logged"
    LOSS = "loss"
    LOSS_SCALE = "loss_scale"
    CARRIED_GRADIENT = "carried_gradient"
    INNER_OUTPUT_GRADIENT = "inner_output_gradient"
    INNER_INPUT_GRADIENT = "inner_input_gradient"
    LOCAL_GRADIENT = "local_gradient"
    SENT = "sent"
    RECEIVED = "received"
    GRADIENT = "gradient"
    GRADIENT_NORM = "gradient_norm"
    HYPERPARAMETER = "hyperparameter"
    APPLIED_GRADIENT = "applied_gradient"
    UPDATED_WEIGHT = "updated_weight"
    UPDATED_BUFFER = "updated_buffer"
    OPTIMIZER_STATE = "optimizer_state"
    RNG_AFTER = "rng_after"


# What only the levels `module` and `op` record.
DEEP_KINDS = frozenset({Kind.MODULE, Kind.MODULE_BACKWARD, Kind.OP})
DEEP_ROLES = frozenset(role for role in Role if role.startswith("inner_"))


class Note(StrEnum):
    """Facts about a whole process. Those that end in a colon are followed by a name."""

    LAUNCH = "launch"
    PROCESS = "process"
    RANK = "rank"
    ALIVE = "alive"
    DROPPED = "dropped"
    STOPPED = "stopped"
    REPLAY = "replay"
    PACKED = "packed"
    DEVICE = "device:"
    GROUP = "group:"
    SOURCE = "source:"
    LIBRARY = "library:"
    LOOP = "loop:"


def loader_key(loader_pass: Mapping[str, Any]) -> str:
    """Names a loader by the details of a pass, since a program may make it anew for each epoch."""
    facts = ("dataset", "length", "batch_size", "sampler")
    return ":".join(str(loader_pass.get(name)) for name in facts)


def forward_key(step: int, index: int) -> str:
    """Names the outermost forward passes of a step, from 1."""
    return f"forward {step} {index}"
