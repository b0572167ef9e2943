"""The words that probes write and the analyzer reads: kinds of event, roles of tensors, notes.

All of them are stored as text, so no value may ever change. docs/format.md lists them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ranktrace._tracer.format import event_details as types

if TYPE_CHECKING:
    # With these defaults, a bare `Kind` or `Event` is one of any kind. Only mypy needs them, and
    # Python has them from 3.13.
    import typing_extensions

    Details = typing_extensions.TypeVar("Details", covariant=True, default=Any)
    Outcome = typing_extensions.TypeVar("Outcome", covariant=True, default=Any)
else:
    Details = TypeVar("Details", covariant=True)
    Outcome = TypeVar("Outcome", covariant=True)

# In a tensor's name, this and a position stand for a key that may be a piece of the user's data.
HIDDEN_KEY = "#"


class Phase(IntEnum):
    """Whether a row of `events` is a whole event, or the beginning or end of a call."""

    INSTANT = 0
    BEGIN = 1
    END = 2


class Role(StrEnum):
    """What a tensor was to the event at which it was read. Listed in the order of a step."""

    ALLOCATED = "allocated"  # whatever the memory of an uninitialised tensor held
    INSPECTED = "inspected"  # a parameter or buffer that was read apart from any call
    LOADED = "loaded"
    RNG_BEFORE = "rng_before"
    BATCH = "batch"
    PLAIN_BATCH = "plain_batch"  # hashes of what is no tensor, such as strings and numbers
    WEIGHT = "weight"
    BUFFER = "buffer"
    INPUT = "input"
    PLAIN_INPUT = "plain_input"
    SAMPLE = "sample"
    SAMPLE_HASH = "sample_hash"  # one hash for each sample, and nothing else of it
    SAMPLE_STATISTICS = "sample_statistics"  # the mean, spread and range of some samples
    SAMPLE_DEVIATIONS = "sample_deviations"  # some samples, less their mean
    OTHER_BATCH = "other_batch"  # a variable that has the size and dtype of a model's input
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
    OPTIMIZER_PARAMETER = "optimizer_parameter"
    METRIC = "metric"
    SAVED = "saved"
    RNG_AFTER = "rng_after"


@dataclass
class KindSpec(Generic[Details, Outcome]):
    """Declares one constant in the body of `Kind`, with what docs/format.md says about it."""

    value: str
    details: type[Details]
    outcome: type[Outcome]
    description: str
    subject: str = ""  # what the event's subject names
    roles: Sequence[Role] = ()  # of the tensors that are read at such an event

    def __set_name__(self, kind_class: type["Kind"], name: str) -> None:
        """Replace the declaration with the constant, which needs the finished class."""
        kind = kind_class(self.value)
        setattr(kind_class, name, kind)
        KIND_SPECS[kind] = self

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type) -> "Kind[Details, Outcome]": ...


KIND_SPECS: dict["Kind", KindSpec] = {}  # every kind, in the order of their declarations


class Kind(str, Generic[Details, Outcome]):
    """What happened at an event. A kind is a string, as a member of a StrEnum is.

    It is no enum, because each constant has a type of its own: `Kind.FORWARD` is a
    `Kind[ForwardDetails, ForwardOutcome]`. So mypy knows the details of the events that
    `rank.of_kind(Kind.FORWARD)` returns.
    """

    __slots__ = ()

    LOADER_PASS = KindSpec(
        "loader_pass",
        types.LoaderPassDetails,
        types.CallOutcome,
        "A pass over a DataLoader begins.",
        subject="loader",
    )
    BATCH = KindSpec(
        "batch",
        types.NoDetails,
        types.BatchOutcome,
        "A DataLoader yields a batch.",
        subject="loader",
        roles=[Role.BATCH, Role.PLAIN_BATCH, Role.RNG_BEFORE, Role.RNG_AFTER],
    )
    FORWARD = KindSpec(
        "forward",
        types.ForwardDetails,
        types.ForwardOutcome,
        "A call of a module from outside any other module.",
        subject="model, or none",
        roles=[
            Role.WEIGHT,
            Role.BUFFER,
            Role.INPUT,
            Role.PLAIN_INPUT,
            Role.SAMPLE,
            Role.OUTPUT,
            Role.RNG_BEFORE,
            Role.RNG_AFTER,
        ],
    )
    INPUT_SOURCE = KindSpec(
        "input_source",
        types.InputSourceDetails,
        types.CallOutcome,
        "Where a forward pass's first input comes from, in steps 1 to 3 if no loader feeds them.",
        roles=[Role.OTHER_BATCH],
    )
    SAMPLES = KindSpec(
        "samples",
        types.SamplesDetails,
        types.CallOutcome,
        "The samples of the forward pass or batch that is its parent, for each line's first calls.",
        roles=[Role.SAMPLE_HASH, Role.SAMPLE_STATISTICS, Role.SAMPLE_DEVIATIONS],
    )
    DATASET = KindSpec(
        "dataset",
        types.DatasetDetails,
        types.CallOutcome,
        "Introduces a dataset when a loader is made. One of torch's has its constructor's stack.",
    )
    DATASET_WRITE = KindSpec(
        "dataset_write",
        types.DatasetWriteDetails,
        types.CallOutcome,
        "The use of a batch has changed what its dataset stores.",
        subject="loader",
    )
    BACKWARD = KindSpec(
        "backward",
        types.BackwardDetails,
        types.BackwardOutcome,
        "A backward pass. Its `loss_scale` is the gradient that was passed for a scalar loss.",
        roles=[
            Role.WEIGHT,
            Role.BUFFER,
            Role.LOSS,
            Role.LOSS_SCALE,
            Role.CARRIED_GRADIENT,
            Role.LOCAL_GRADIENT,
            Role.GRADIENT,
            Role.RNG_BEFORE,
            Role.RNG_AFTER,
        ],
    )
    AUTOGRAD_GRAD = KindSpec(
        "autograd_grad",
        types.AutogradGradDetails,
        types.CallOutcome,
        "A backward pass that writes no `.grad`, as by `torch.autograd.grad`.",
    )
    GRAPH = KindSpec(
        "graph",
        types.GraphDetails,
        types.CallOutcome,
        "The autograd graph, in the first three steps and after a new optimizer.",
    )
    FRAMEWORK_BACKWARD = KindSpec(
        "framework_backward",
        types.FrameworkBackwardDetails,
        types.CallOutcome,
        "A framework's own call around a backward pass.",
        subject="the call",
    )
    STAGE_INPUT = KindSpec(
        "stage_input",
        types.NoDetails,
        types.CallOutcome,
        "A stage of Megatron's pipeline is about to use what a neighbour has sent.",
        subject="`activation` or `gradient`",
        roles=[Role.RECEIVED],
    )
    OPTIMIZER_STEP = KindSpec(
        "optimizer_step",
        types.OptimizerStepDetails,
        types.OptimizerStepOutcome,
        "A call of `optimizer.step`.",
        subject="optimizer",
        roles=[
            Role.APPLIED_GRADIENT,
            Role.UPDATED_WEIGHT,
            Role.UPDATED_BUFFER,
            Role.HYPERPARAMETER,
            Role.OPTIMIZER_STATE,
        ],
    )
    ZERO_GRAD = KindSpec(
        "zero_grad",
        types.NoDetails,
        types.CallOutcome,
        "A call of `optimizer.zero_grad`, or of Megatron's `zero_grad_buffer`.",
        subject="optimizer",
    )
    CLIP = KindSpec(
        "clip",
        types.ClipDetails,
        types.CallOutcome,
        "Clipping by `clip_grad_norm_`, `clip_grad_value_` or `clip_grads_with_norm_`.",
        subject="function",
        roles=[Role.GRADIENT_NORM],
    )
    FRAMEWORK_CLIP = KindSpec(
        "framework_clip",
        types.ClipDetails,
        types.CallOutcome,
        "Clipping by FSDP, DeepSpeed or Megatron.",
        subject="function",
        roles=[Role.GRADIENT_NORM],
    )
    SCHEDULER_STEP = KindSpec(
        "scheduler_step",
        types.SchedulerStepDetails,
        types.SchedulerStepOutcome,
        "A call of `scheduler.step`.",
        subject="scheduler",
    )
    FRAMEWORK_SCHEDULER_STEP = KindSpec(
        "framework_scheduler_step",
        types.FrameworkSchedulerStepDetails,
        types.CallOutcome,
        "A framework's own call around `scheduler.step`.",
        subject="wrapper",
    )
    SCALE_LOSS = KindSpec(
        "scale_loss",
        types.NoDetails,
        types.CallOutcome,
        "A call of `GradScaler.scale`, or of Megatron's `scale_loss`.",
        subject="scaler",
        roles=[Role.LOSS, Role.LOSS_SCALE],
    )
    UNSCALE = KindSpec(
        "unscale",
        types.ScalerOptimizerDetails,
        types.CallOutcome,
        "A call of `GradScaler.unscale_`.",
        subject="scaler",
    )
    SCALER_STEP = KindSpec(
        "scaler_step",
        types.ScalerOptimizerDetails,
        types.CallOutcome,
        "A call of `GradScaler.step`.",
        subject="scaler",
    )
    SCALER_UPDATE = KindSpec(
        "scaler_update",
        types.NoDetails,
        types.CallOutcome,
        "A call of `GradScaler.update`.",
        subject="scaler",
        roles=[Role.LOSS_SCALE],
    )
    COLLECTIVE = KindSpec(
        "collective",
        types.CollectiveDetails,
        types.CollectiveOutcome,
        "A collective or point-to-point call.",
        subject="operation",
        roles=[Role.SENT, Role.RECEIVED],
    )
    WAIT = KindSpec(
        "wait",
        types.WaitDetails,
        types.CallOutcome,
        "The program waits for the collective that this links to.",
        subject="operation",
    )
    PROGRESS = KindSpec(
        "progress",
        types.ProgressDetails,
        types.CallOutcome,
        "A device has reached or finished the collective that this links to.",
        subject="operation",
    )
    GRAPH_CAPTURE = KindSpec(
        "graph_capture",
        types.NoDetails,
        types.GraphCaptureOutcome,
        "A CUDA graph is captured. The calls that go into it are recorded at its replays.",
        subject="graph",
    )
    GRAPH_REPLAY = KindSpec(
        "graph_replay",
        types.NoDetails,
        types.GraphReplayOutcome,
        "A replay of the CUDA graph whose capture this links to. It encloses the captured calls.",
        subject="graph",
    )
    NO_SYNC = KindSpec(
        "no_sync",
        types.NoDetails,
        types.CallOutcome,
        "A `no_sync()` region of DDP. It is no other event's parent.",
        subject="wrapper",
    )
    DDP_WRAP = KindSpec(
        "ddp_wrap",
        types.DdpWrapDetails,
        types.CallOutcome,
        "A module is wrapped in DDP.",
        subject="wrapper",
    )
    DDP_FORWARD = KindSpec(
        "ddp_forward",
        types.DdpForwardDetails,
        types.CallOutcome,
        "DDP's `forward` is called with gradients on.",
        subject="wrapper",
    )
    MODEL = KindSpec(
        "model",
        types.ModelDetails,
        types.CallOutcome,
        "Introduces a model. The stack is that of the line that made its weights.",
        subject="model",
    )
    OPTIMIZER = KindSpec(
        "optimizer",
        types.OptimizerDetails,
        types.CallOutcome,
        "Introduces an optimizer, and again when it has grown. The stack is its constructor's.",
        subject="optimizer",
    )
    SCHEDULER = KindSpec(
        "scheduler",
        types.SchedulerDetails,
        types.CallOutcome,
        "Introduces a scheduler. The stack is its constructor's.",
        subject="scheduler",
    )
    SCHEDULER_ATTACHED = KindSpec(
        "scheduler_attached",
        types.SchedulerAttachedDetails,
        types.CallOutcome,
        "An optimizer that steps has a scheduler. The stack is the scheduler's constructor's.",
        subject="optimizer",
    )
    SCALER = KindSpec(
        "scaler",
        types.NoDetails,
        types.CallOutcome,
        "Introduces a GradScaler. The stack is its constructor's.",
        subject="scaler",
    )
    SAMPLER = KindSpec(
        "sampler",
        types.SamplerDetails,
        types.CallOutcome,
        "Introduces a loader's sampler. The stack is its constructor's.",
        subject="loader",
    )
    PARAMETERS_CHANGED = KindSpec(
        "parameters_changed",
        types.ParametersChangedDetails,
        types.CallOutcome,
        "Parameters are frozen, unfrozen or added.",
        subject="model",
    )
    CONVERT = KindSpec(
        "convert",
        types.ConvertDetails,
        types.CallOutcome,
        "A call such as `to` or `half` changes dtypes or unties parameters.",
        subject="model",
    )
    SHARD = KindSpec(
        "shard",
        types.ShardDetails,
        types.CallOutcome,
        "`fully_shard` is first called on a mesh that also replicates.",
    )
    PARALLEL_GROUPS = KindSpec(
        "parallel_groups",
        types.ParallelGroupsDetails,
        types.CallOutcome,
        "Megatron wraps a model for training over these groups of ranks.",
        subject="model",
    )
    UNWRITTEN = KindSpec(
        "unwritten",
        types.UnwrittenDetails,
        types.CallOutcome,
        "A model in use has a tensor that torch has not written. The stack is its allocation's.",
        subject="model",
        roles=[Role.ALLOCATED, Role.INSPECTED],
    )
    UNTRAINED = KindSpec(
        "untrained",
        types.UntrainedDetails,
        types.CallOutcome,
        "Parameters that nothing trains were written, or share memory with trained ones.",
        subject="model",
        roles=[Role.INSPECTED],
    )
    MODE = KindSpec(
        "mode",
        types.ModeDetails,
        types.CallOutcome,
        "`train()` or `eval()` changes a module's mode.",
        subject="model",
    )
    AUTOCAST_KEPT = KindSpec(
        "autocast_kept",
        types.AutocastKeptDetails,
        types.CallOutcome,
        "An autocast region stayed open across an update.",
    )
    SEED = KindSpec(
        "seed",
        types.SeedDetails,
        types.CallOutcome,
        "A global generator is seeded, or its state is set.",
        subject="generator",
        roles=[Role.RNG_AFTER],
    )
    DRAW = KindSpec(
        "draw",
        types.NoDetails,
        types.CallOutcome,
        "A function draws random numbers in a module that is in eval mode.",
        subject="function",
    )
    TAKE_STATE = KindSpec(
        "take_state",
        types.StateDetails,
        types.CallOutcome,
        "A call of a module's `state_dict`.",
        subject="model",
    )
    LOAD_STATE = KindSpec(
        "load_state",
        types.LoadStateDetails,
        types.CallOutcome,
        "A call of `load_state_dict`. It links to the `take_state` that made the state.",
        subject="object",
        roles=[Role.LOADED],
    )
    SAVE_FILE = KindSpec(
        "save_file",
        types.CheckpointFileDetails,
        types.CallOutcome,
        "A call of `torch.save`. It links to the `take_state` that made the state.",
    )
    LOAD_FILE = KindSpec(
        "load_file", types.CheckpointFileDetails, types.CallOutcome, "A call of `torch.load`."
    )
    SAVE_TENSORS = KindSpec(
        "save_tensors",
        types.SaveTensorsDetails,
        types.CallOutcome,
        "What is serialised once training has begun, be it to a file or to a buffer.",
        subject="`torch.save`, `safetensors` or `distributed checkpoint`",
        roles=[Role.SAVED, Role.OPTIMIZER_STATE],
    )
    OPTIMIZER_STATE = KindSpec(
        "optimizer_state",
        types.OptimizerStateDetails,
        types.CallOutcome,
        "What an optimizer holds when its `state_dict` is taken, and at its first step after a "
        "load. Of each parameter's state, one tensor is read.",
        subject="optimizer",
        roles=[Role.OPTIMIZER_PARAMETER, Role.OPTIMIZER_STATE],
    )
    METRIC = KindSpec(
        "metric",
        types.NoDetails,
        types.CallOutcome,
        "Introduces a metric that a callback monitors. The stack is that of the line that logs it.",
        subject="metric",
    )
    DECISION = KindSpec(
        "decision",
        types.DecisionDetails,
        types.CallOutcome,
        "A callback decides by a metric whether to save or stop. The stack is its constructor's.",
        subject="callback",
        roles=[Role.METRIC],
    )
    WARNING = KindSpec(
        "warning",
        types.MessageDetails,
        types.CallOutcome,
        "Python shows a warning for the first time.",
        subject="class",
    )
    SETTINGS = KindSpec(
        "settings",
        types.SettingsDetails,
        types.CallOutcome,
        "torch's numerical settings, at first and whenever they change.",
    )
    MODULE = KindSpec(
        "module",
        types.ModuleDetails,
        types.CallOutcome,
        "A call of a submodule, from the level `module` on.",
        subject="path",
        roles=[Role.INNER_INPUT, Role.INNER_OUTPUT],
    )
    MODULE_BACKWARD = KindSpec(
        "module_backward",
        types.ModuleDetails,
        types.CallOutcome,
        "A gradient reaches the `module` call that this links to.",
        subject="path",
        roles=[Role.INNER_INPUT_GRADIENT, Role.INNER_OUTPUT_GRADIENT],
    )
    OP = KindSpec(
        "op",
        types.OpDetails,
        types.CallOutcome,
        "A torch operator, at the level `op`.",
        subject="operator",
        roles=[Role.INNER_INPUT, Role.INNER_OUTPUT, Role.RNG_BEFORE],
    )
    LOG = KindSpec(
        "log",
        types.NoDetails,
        types.CallOutcome,
        "A call of `ranktrace.log`.",
        subject="name",
        roles=[Role.LOGGED],
    )
    STEP_MARK = KindSpec(
        "step_mark", types.NoDetails, types.CallOutcome, "The program marks the end of a step."
    )
    PAUSE = KindSpec(
        "pause",
        types.PauseDetails,
        types.CallOutcome,
        "A region in which no tensor is read. It is no other event's parent.",
    )
    SNAPSHOT = KindSpec(
        "snapshot",
        types.SnapshotDetails,
        types.CallOutcome,
        "The training state is saved for replays.",
    )
    RESTORE = KindSpec(
        "restore", types.RestoreDetails, types.CallOutcome, "A replay has restored a snapshot."
    )
    WATCH = KindSpec(
        "watch",
        types.NoDetails,
        types.CallOutcome,
        "The replayed step begins or ends.",
        subject="none, or `end`",
    )
    BLACK_BOX = KindSpec(
        "black_box",
        types.BlackBoxDetails,
        types.CallOutcome,
        "The last batches are saved at a failure.",
    )
    STALL = KindSpec(
        "stall",
        types.StallDetails,
        types.CallOutcome,
        "The process has recorded nothing for a while.",
    )
    EXCEPTION = KindSpec(
        "exception",
        types.MessageDetails,
        types.CallOutcome,
        "The exception that ends the process.",
        subject="class",
    )
    EXIT = KindSpec(
        "exit",
        types.ExitDetails,
        types.CallOutcome,
        "The process exits.",
        roles=[Role.WEIGHT, Role.BUFFER, Role.GRADIENT],
    )
    GAP = KindSpec("gap", types.GapDetails, types.CallOutcome, "Something could not be recorded.")


# What only the levels `module` and `op` record.
DEEP_KINDS = frozenset({Kind.MODULE, Kind.MODULE_BACKWARD, Kind.OP})
DEEP_ROLES = frozenset(role for role in Role if role.startswith("inner_"))


class CollectiveProgress(StrEnum):
    """How far a device is with a collective that was queued."""

    REACHED = "reached"
    DONE = "done"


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
    VERSIONS = "versions"
    DEVICE = "device:"
    GROUP = "group:"
    SOURCE = "source:"
    LIBRARY = "library:"
    LOOP = "loop:"


def loader_key(loader_pass: types.LoaderPassDetails) -> str:
    """Name a loader by the details of a pass, since a program may make it anew for each epoch."""
    facts = ("dataset", "length", "batch_size", "sampler")
    return ":".join(str(loader_pass.get(name)) for name in facts)


def forward_key(step: int, index: int) -> str:
    """Name one of the outermost forward passes of a step, which count from 1."""
    return f"forward {step} {index}"
