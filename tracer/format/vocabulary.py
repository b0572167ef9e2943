"""The words that probes write and the analyzer reads. docs/format.md lists each one's details."""

from enum import IntEnum, StrEnum


class Phase(IntEnum):
    INSTANT = 0
    BEGIN = 1
    END = 2


class Kind(StrEnum):
    """What happened."""

    BATCH = "batch"
    FORWARD = "forward"
    BACKWARD = "backward"
    FRAMEWORK_BACKWARD = "framework_backward"
    OPTIMIZER_STEP = "optimizer_step"
    ZERO_GRAD = "zero_grad"
    CLIP = "clip"
    SCHEDULER_STEP = "scheduler_step"
    FRAMEWORK_SCHEDULER_STEP = "framework_scheduler_step"
    SCALE_LOSS = "scale_loss"
    UNSCALE = "unscale"
    SCALER_STEP = "scaler_step"
    SCALER_UPDATE = "scaler_update"
    COLLECTIVE = "collective"
    WAIT = "wait"
    NO_SYNC = "no_sync"
    DDP_WRAP = "ddp_wrap"
    DDP_FORWARD = "ddp_forward"
    MODEL = "model"
    PARAMETERS_CHANGED = "parameters_changed"
    EXCEPTION = "exception"
    EXIT = "exit"
    GAP = "gap"


class Role(StrEnum):
    """What a tensor was to the event at which it was read. Listed in the order of a step."""

    BATCH = "batch"
    RNG_BEFORE = "rng_before"
    WEIGHT = "weight"
    BUFFER = "buffer"
    INPUT = "input"
    OUTPUT = "output"
    LOSS = "loss"
    LOSS_SCALE = "loss_scale"
    CARRIED_GRADIENT = "carried_gradient"
    LOCAL_GRADIENT = "local_gradient"
    SENT = "sent"
    RECEIVED = "received"
    GRADIENT = "gradient"
    GRADIENT_NORM = "gradient_norm"
    HYPERPARAMETER = "hyperparameter"
    APPLIED_GRADIENT = "applied_gradient"
    UPDATED_WEIGHT = "updated_weight"
    UPDATED_BUFFER = "updated_buffer"
    RNG_AFTER = "rng_after"


class Note(StrEnum):
    """Facts about a whole process. Those that end in a colon are followed by a name."""

    LAUNCH = "launch"
    PROCESS = "process"
    RANK = "rank"
    GROUP = "group:"
    SOURCE = "source:"
