"""The details and the outcome of each kind of event, as TypedDicts.

An event's *details* are what is known when it begins, and a call's *outcome* is what is known when
it ends. Both are stored as JSON objects, and are plain dicts at run time. Probes build them and the
analyzer reads them, so mypy checks the keys on both sides. `Kind` in vocabulary.py pairs each kind
with its two types.

The text beside each key is its documentation: `make docs` copies it into docs/format.md. Traces of
every release must stay readable, so never rename a key, and make a new one `NotRequired`.
"""

from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

# Shared by several kinds


class NoDetails(TypedDict):
    """The details of a kind that has none."""


class CallOutcome(TypedDict, total=False):
    """What every outcome can hold. All keys of outcomes are optional, as a call may never end."""

    raised: Annotated[str, "The class of the exception that ended the call"]
    in_flight: Annotated[
        list[str], "The roles of tensors left unread, as another stream wrote them"
    ]


# `class` and `async` are keywords, so only this syntax can declare them.
_WithClass = TypedDict("_WithClass", {"class": Annotated[str, "The name of the object's class"]})
_WithAsync = TypedDict(
    "_WithAsync", {"async": Annotated[bool, "Whether the call returns before the work is done"]}
)

_ModulePath = Annotated[str, "The module's path in its model, or empty for the model itself"]
_OptimizerLabel = Annotated[str, "The label of the optimizer"]
_UnreadClasses = Annotated[
    list[str], "The classes of values that could not be read. Release 0.1.0 lacks this key."
]

# One parameter group of an optimizer without its parameters, such as {"lr": 0.1, "momentum": 0}.
Hyperparameters = dict[str, Any]


# Data


class SamplerDetails(_WithClass):
    """The sampler of a DataLoader."""


class LoaderPassDetails(TypedDict):
    """A DataLoader and its sampler at the start of a pass."""

    dataset: Annotated[str, "The dataset's class"]
    length: Annotated[int | None, "The dataset's length, if it has one"]
    dataset_number: NotRequired[
        Annotated[int | None, "Equal for loaders of the same dataset object, where that is known"]
    ]
    batch_size: Annotated[int | None, "The loader's `batch_size`"]
    workers: Annotated[int, "The loader's `num_workers`"]
    persistent: NotRequired[Annotated[bool, "The loader's `persistent_workers`"]]
    collate: Annotated[str, "The name of the loader's `collate_fn`"]
    sampler: Annotated[str, "The sampler's class"]
    sampler_length: Annotated[int | None, "The sampler's length, if it is one of torch's"]
    explicit_length: NotRequired[Annotated[bool, "Whether a RandomSampler was given `num_samples`"]]
    shuffle: NotRequired[Annotated[bool, "The sampler's `shuffle`; true for a RandomSampler"]]
    seed: NotRequired[Annotated[int, "The sampler's `seed`"]]
    seed_hidden: NotRequired[Annotated[bool, "`trace pack` replaced `seed` with a negative number"]]
    epoch: NotRequired[Annotated[int, "The sampler's `epoch`"]]
    num_replicas: NotRequired[Annotated[int, "The sampler's `num_replicas`"]]
    rank: NotRequired[Annotated[int, "The sampler's `rank`"]]
    drop_last: NotRequired[Annotated[bool, "The sampler's `drop_last`"]]
    replacement: NotRequired[Annotated[bool, "The sampler's `replacement`"]]


class BatchOutcome(CallOutcome, total=False):
    """What went into a batch."""

    samples: Annotated[int, "How many samples the sampler picked"]
    indices: Annotated[list[int], "Their indices, for the first batches of a pass"]
    elements: Annotated[int, "The samples' elements before collation, for the first batches"]
    largest: Annotated[int, "The elements of the largest tensor or list among those samples"]
    unread: _UnreadClasses


class SamplesDetails(TypedDict):
    """The samples that a model is given, or those of a batch as their dataset stores them."""

    count: Annotated[int, "How many there are; only the first may have been read"]
    shape: Annotated[list[int], "The shape of one in the largest tensor, if it is known"]
    elements: Annotated[int, "The elements of one in all tensors"]
    has_text: NotRequired[Annotated[bool, "For a batch: whether text is stored, such as paths"]]
    indexed: NotRequired[Annotated[bool, "For a batch: whether it holds the sampler's indices"]]
    view: NotRequired[
        Annotated[
            list[int],
            "For a slice of a larger tensor: that one's number, the offset, and its `_version`",
        ]
    ]


class DatasetDetails(_WithClass):
    """A dataset, whether or not it is ever read."""

    number: Annotated[int, "As `dataset_number` of a pass"]
    length: Annotated[int | None, "The length that its attributes suggest"]
    parts: Annotated[list[int], "The numbers of the datasets that it wraps, at any depth"]


class DatasetWriteDetails(_WithClass):
    """A change to the data that a dataset stores."""

    attribute: Annotated[str, "The dataset's attribute that holds the data, or empty for itself"]
    by_loop: Annotated[bool, "It happened after the batch had left the loader, through a view"]
    again: Annotated[bool, "The samples had been read before, so this is no cache being filled"]
    line_found: Annotated[bool, "The stack is that of the write, and not of the batch"]


# Models and forward passes


class ModelDetails(_WithClass):
    """A model as it is when it is first used."""

    born: Annotated[int, "Its place in the order in which the process constructed its models"]
    devices: Annotated[list[str], "The devices of its parameters"]
    frozen: Annotated[list[str], "The parameters that do not require a gradient"]
    tied: Annotated[list[list[str]], "For each parameter that has several names, those names"]
    statistics: Annotated[list[str], "The buffers of its normalisation layers"]
    variable: NotRequired[
        Annotated[str | None, "The program's name for it. Release 0.1.0 lacks this key."]
    ]
    copied: NotRequired[Annotated[bool, "It was made by `copy.deepcopy`, or unpickled"]]
    pretrained: NotRequired[Annotated[bool, "`from_pretrained` loaded it, or a part of it"]]
    idle_draws: NotRequired[
        Annotated[bool, "A kernel of it advances the generator, and uses no random number"]
    ]
    watched: NotRequired[
        Annotated[bool, "`unwritten` and `untrained` events are recorded, unlike in release 0.1.0"]
    ]


class ParametersChangedDetails(TypedDict):
    """Parameters that one line of the program froze, unfroze or added."""

    change: Annotated[str, "`frozen`, `unfrozen`, `added` or `frozen from the start`"]
    names: Annotated[list[str], "The parameters' names"]


class ConvertDetails(_WithClass):
    """A module after a conversion."""

    dtypes: Annotated[list[str], "The dtypes of its parameters afterwards"]
    untied: Annotated[list[list[str]], "The groups of names that no longer share one parameter"]


class ShardDetails(TypedDict):
    """Hybrid sharding."""

    mesh: Annotated[list[int], "The number of replicas, and of shards in each"]


class ParallelGroupsDetails(TypedDict):
    """The ranks of each of this rank's groups."""

    data: Annotated[list[int], "Those that average their gradients, context parallelism included"]
    tensor: Annotated[list[int], "Those among which its layers are split"]
    pipeline: Annotated[list[int], "Those that hold the stages"]
    expert: Annotated[list[int], "Those among which its experts are spread"]


class UnwrittenDetails(TypedDict):
    """A parameter or buffer that was allocated without values, and has not been written since."""

    name: Annotated[str, "Its name in the model"]
    origin: Annotated[str, "`constructor`, or `materialised` if it replaced a tensor"]


class UntrainedDetails(TypedDict):
    """What became of a model's untrained parameters since the recorder last looked."""

    written: Annotated[list[str], "Those that were written in place"]
    shared: Annotated[
        list[list[str]], "The name of each that is an alias, and the trained model and name"
    ]


class ModeDetails(_WithClass):
    """A module that was switched between train and eval mode."""

    module: _ModulePath
    training: Annotated[bool, "The new value of its `training` flag"]


class LayerModes(TypedDict):
    """Which layers of a module are in train mode."""

    training: Annotated[bool, "The module's own `training` flag"]
    switched: Annotated[list[str], "The submodules whose `training` differs from their parent's"]
    dropout: Annotated[list[int], "How many layers with dropout are in train and in eval mode"]
    norm: Annotated[list[int], "The same two counts for layers with running statistics"]
    averaging: NotRequired[
        Annotated[bool, "A norm layer has `momentum=None`, as while it is recalibrated"]
    ]


class ForwardDetails(_WithClass, LayerModes):
    """A module when it is called. `dropout_layers` and `norm_layers` unpack the two counts."""

    module: _ModulePath
    grad: Annotated[bool, "Whether gradients are enabled"]
    autocast: Annotated[str | None, "The dtype of autocast, if that is on"]


class ForwardOutcome(CallOutcome, total=False):
    """What a forward pass did."""

    called: Annotated[
        list[list[str]], "The model and path of each layer with parameters that ran, at first"
    ]
    drew: Annotated[list[str], "The generators other than torch's that a recomputation drew from"]
    unread: _UnreadClasses


class InputSourceDetails(TypedDict):
    """What the program's variables say about a model's first input."""

    remade: Annotated[bool, "A variable holds it, and none of its length was there a step ago"]
    parts: Annotated[int, "If so, how often it fits into a tensor that it was taken from, or 0"]


class LayerCounts(NamedTuple):
    """How many layers of one type were in each mode during a forward pass."""

    in_train_mode: int
    in_eval_mode: int


def dropout_layers(forward: ForwardDetails) -> LayerCounts:
    """Return the modes of the layers that apply dropout, attention and RNN layers included."""
    return LayerCounts(*forward["dropout"])


def norm_layers(forward: ForwardDetails) -> LayerCounts:
    """Return the modes of the normalisation layers that keep running statistics."""
    return LayerCounts(*forward["norm"])


class AutocastKeptDetails(TypedDict):
    """An autocast region that stayed open across an update."""

    first_forward: Annotated[int, "The count of forward passes when the region cached its weights"]


class ModuleDetails(_WithClass):
    """A submodule that is called, or that a gradient reaches."""

    model: Annotated[str, "The label of its model, or empty"]


class OpDetails(TypedDict):
    """One torch operator."""

    module: Annotated[str, "The path of the module that it belongs to"]
    node: NotRequired[Annotated[str, "In a backward pass, the autograd node that runs it"]]
    numbers: NotRequired[Annotated[int, "In a replay, a checksum of its plain arguments"]]


# Backward passes


class BackwardDetails(TypedDict, total=False):
    """A backward pass."""

    new_optimizer: Annotated[bool, "An optimizer was constructed since the last backward pass"]
    direct: Annotated[bool, "The engine was called directly. Release 0.1.0 recorded no such pass."]


class AutogradGradDetails(TypedDict):
    """A backward pass that returns its gradients."""

    create_graph: Annotated[bool, "Whether the gradients can be differentiated in turn"]


class BackwardOutcome(CallOutcome, total=False):
    """What happened during a backward pass."""

    rewound: Annotated[bool, "A generator's state was set inside, as checkpointing does"]


class GraphNode(TypedDict):
    """One node of an autograd graph. A leaf has no `edges`."""

    name: Annotated[str, "Such as `AddmmBackward0`"]
    sequence: NotRequired[Annotated[int, "torch's sequence number for the node"]]
    edges: NotRequired[
        Annotated[list[list[int]], "For each input, its node's index and that node's output number"]
    ]
    parameter: NotRequired[Annotated[list[str], "For a model's parameter, the model and the name"]]
    reduction: NotRequired[Annotated[str, "For a loss function, `none`, `mean` or `sum`"]]
    shape: NotRequired[Annotated[list[int], "For a node that broadcasts, the result's shape"]]
    operand: NotRequired[Annotated[list[int], "For a node that broadcasts, the operand's shape"]]


class GraphDetails(TypedDict):
    """The autograd graph behind a loss."""

    nodes: Annotated[list[GraphNode], "From the loss down; empty if there are too many"]


class FrameworkBackwardDetails(TypedDict, total=False):
    """What a framework does around a backward pass."""

    keeps_gradients: Annotated[bool, "The framework accumulates somewhere else than in `.grad`"]
    loss_scale: Annotated[float, "The factor by which it multiplies the loss"]
    partial_losses: Annotated[bool, "The losses inside are added up, and given to a later pass"]
    divisor: Annotated[int, "The number by which it divides the accumulated gradients"]


class ClipDetails(TypedDict):
    """Gradient clipping."""

    limit: Annotated[float | None, "The largest norm or value, if it was given as a number"]
    norm_type: NotRequired[Annotated[str, "The order of the norm, if it is not 2"]]
    norm: NotRequired[Annotated[float, "The gradient norm, where a framework has it as a number"]]


# Optimizers, schedulers and loss scalers


class OptimizerDetails(_WithClass):
    """An optimizer and what it holds."""

    parameters: Annotated[list[list[list[str]]], "For each group, its parameters' model and name"]
    repeated: Annotated[list[list[str]], "The model and name of each parameter that is in it twice"]
    states: Annotated[int, "How many parameters have state already"]
    custom: NotRequired[Annotated[bool, "Whether its `step` is defined outside torch"]]
    masters: NotRequired[Annotated[bool, "It holds master copies or slices of those parameters"]]


class OptimizerStepDetails(TypedDict):
    """A call of an optimizer's `step`."""

    groups: Annotated[list[Hyperparameters], "The hyperparameters of each parameter group"]
    wrapper: Annotated[bool, "Whether the optimizer only wraps another"]
    closure: NotRequired[Annotated[bool, "It was given a closure"]]


class OptimizerStepOutcome(CallOutcome, total=False):
    """What an optimizer's `step` did."""

    groups_after: Annotated[list[Hyperparameters], "The hyperparameters, if the call changed them"]
    skipped: Annotated[bool, "Whether a framework's engine skipped the update"]
    wider_state: Annotated[bool, "At its first step: it may hold float32 copies of 16-bit weights"]


class SchedulerDetails(TypedDict):
    """A learning-rate scheduler before its first step."""

    classes: Annotated[list[str], "Its class, and those of the schedulers inside it"]
    position: Annotated[float | None, "Its `last_epoch`"]
    numbers: NotRequired[Annotated[list[int], "The whole numbers that its rate function holds"]]


class SchedulerAttachedDetails(_WithClass):
    """The last scheduler that was made for an optimizer, as its constructor left it."""

    horizon: Annotated[int | None, "The number of steps that the schedule was laid out for"]
    period: Annotated[int | None, "Its `step_size`, its `T_0` or its first milestone"]
    numbers: Annotated[list[int], "The whole numbers that its rate function holds"]
    constant: Annotated[bool, "Whether it is known that it would never change the rate"]


class SchedulerStepDetails(TypedDict):
    """A call of a scheduler's `step`."""

    optimizer: _OptimizerLabel
    has_argument: Annotated[bool, "Whether it was given an epoch or a metric"]
    horizon: Annotated[int | None, "The number of steps that the schedule was laid out for"]
    metric: NotRequired[Annotated[float, "What a ReduceLROnPlateau was given, if on the host"]]


class SchedulerStepOutcome(CallOutcome, total=False):
    """A scheduler after its `step`."""

    position: Annotated[float | None, "Its `last_epoch`"]
    lr: Annotated[list[Any], "Each group's learning rate; text for a tensor on a device"]


class FrameworkSchedulerStepDetails(TypedDict):
    """A framework's wrapper around a scheduler."""

    framework: Annotated[str, "The framework's name"]
    per_process: Annotated[bool, "Whether it steps the scheduler once for each process"]


class ScalerOptimizerDetails(TypedDict):
    """A call of a GradScaler that takes an optimizer."""

    optimizer: _OptimizerLabel


# Distributed training


class CollectiveDetails(_WithAsync):
    """A collective or point-to-point call. One without tensors has no `dtype` and so on."""

    group: Annotated[str, "The label of the process group, as in the note `group:LABEL`"]
    direct: NotRequired[Annotated[bool, "The user's own code made this asynchronous call"]]
    op: NotRequired[Annotated[str, "The reduction, such as `sum`"]]
    factor: NotRequired[Annotated[float, "What `premul_sum` multiplies by, unless it is a tensor"]]
    coalesced: NotRequired[Annotated[bool, "The backend held it back, to run it with others"]]
    root: NotRequired[Annotated[int, "The root's rank within the group"]]
    peer: NotRequired[Annotated[int, "The other side of a send or receive, within the group"]]
    tag: NotRequired[Annotated[int, "The tag of a send or receive"]]
    dtype: NotRequired[Annotated[str, "The first tensor's dtype"]]
    shape: NotRequired[Annotated[list[int], "The first tensor's shape"]]
    elements: NotRequired[Annotated[int, "The elements of all its tensors"]]
    requires_grad: NotRequired[Annotated[bool, "Whether any of its tensors requires a gradient"]]
    grad: NotRequired[Annotated[bool, "If one does, outside backward: whether gradients are on"]]
    producer: NotRequired[Annotated[str, "With `grad`: the class of the first tensor's `grad_fn`"]]
    edges: NotRequired[
        Annotated[
            list[list[int]],
            "With `grad`: the sequence and output number of that node, and of what it copies",
        ]
    ]


class CollectiveOutcome(CallOutcome, total=False):
    """How a collective ended."""

    queued: Annotated[bool, "It was only queued on a device, and `progress` events follow"]


class WaitDetails(TypedDict, total=False):
    """A wait for an asynchronous collective."""

    how: Annotated[str, "`get_future`, `is_completed` or `batched`, if it was not by `wait()`"]


class ProgressDetails(TypedDict):
    """How far a device is with a queued collective."""

    state: Annotated[str, "`reached` or `done`"]


class DdpWrapDetails(TypedDict):
    """A DistributedDataParallel wrapper and its options."""

    model: Annotated[str, "The label of the model that holds the wrapped module"]
    module: _ModulePath
    ranks: Annotated[list[int], "The ranks of its process group"]
    find_unused_parameters: Annotated[bool, "DDP's option"]
    static_graph: Annotated[bool, "DDP's option"]
    broadcast_buffers: Annotated[bool, "Whether it has buffers and broadcasts them"]


class DdpForwardDetails(TypedDict):
    """What DDP knows when it decides whether the next backward pass is synchronised."""

    sync: Annotated[bool, "Whether the next backward pass reduces the gradients"]
    unknown: Annotated[list[str], "The trainable parameters that its reducer lacks"]
    frozen: Annotated[list[str], "Its reducer's parameters that have been frozen since"]
    hook: Annotated[str | None, "The name of its communication hook"]


# CUDA graphs


class GraphCaptureOutcome(CallOutcome, total=False):
    """The capture of a CUDA graph."""

    calls: Annotated[int, "How many calls went into it, such as forward passes and collectives"]


class GraphReplayOutcome(CallOutcome, total=False):
    """A replay of a CUDA graph."""

    unread: Annotated[list[str], "The roles that could not be read at some of its calls"]


# Checkpoints


class StateDetails(_WithClass):
    """An object whose `state_dict` is taken or loaded."""

    of: Annotated[str, "`module`, `optimizer`, `scheduler` or `scaler`"]
    module: NotRequired[_ModulePath]


class LoadStateDetails(StateDetails, total=False):
    """A call of `load_state_dict`. `updates` is for optimizers, and the rest for modules."""

    strict: Annotated[bool, "The argument `strict`"]
    given: Annotated[int, "How many entries the state had"]
    aliased: Annotated[int, "How many of them were the module's own parameters"]
    missing: Annotated[list[str], "The module's keys that the state lacked"]
    unexpected: Annotated[list[str], "The state's keys that the module lacked"]
    unexpected_shapes: Annotated[list[list[int] | None], "Their shapes, where they were tensors"]
    number: Annotated[int, "From 1 for loads that left keys missing, and otherwise 0"]
    follows: Annotated[list[int], "The `number` of each earlier such load into the same module"]
    updates: Annotated[int | None, "How many updates an optimizer's state has seen, if known"]


class CheckpointFileDetails(TypedDict):
    """What `torch.save` wrote or `torch.load` read."""

    path: Annotated[str, "The file's absolute path"]
    keys: Annotated[list[str], "The first keys of the outermost dict"]
    optimizer_state: Annotated[bool, "Whether it holds an optimizer's state"]
    rates: Annotated[list[float], "Each `lr` and `initial_lr` of the optimizers in it"]
    aliased: NotRequired[
        Annotated[bool, "When saving: whether a model's state still is its live parameters"]
    ]


class SaveTensorsDetails(TypedDict):
    """An object that is serialised."""

    path: Annotated[str, "The absolute path of the file or folder; empty for a buffer"]
    has_floats: Annotated[bool, "Whether it holds plain floats, outside optimizers' states"]
    complete: Annotated[bool, "Whether all of its tensors could be found and read"]


class OptimizerStateDetails(TypedDict):
    """An optimizer whose state is taken, or has been restored."""

    restored: Annotated[bool, "True at its first step after a load, and false at `state_dict`"]


class DecisionDetails(TypedDict):
    """A callback that keeps the best checkpoint, or stops training early."""

    metric: Annotated[str, "The name of the metric that it monitors"]


# Randomness and numerical settings


class SeedDetails(TypedDict):
    """A call that seeds a global generator or sets its state."""

    seed: Annotated[int | None, "The seed, if a whole number was given"]
    seed_hidden: NotRequired[Annotated[bool, "`trace pack` replaced `seed` with a negative number"]]


# The keys are the names in the recorder's table of torch's settings, with `threads` and `gpu`.
# Readers go through all of them alike, and each release of torch may add some.
SettingsDetails = dict[str, Any]


# Snapshots and replays


class SnapshotDetails(TypedDict):
    """A snapshot that was taken, or that could not be."""

    step: NotRequired[Annotated[int, "The step that it precedes, as the recorder predicted it"]]
    bytes: Annotated[int, "The size of its tensors, with those that it shares with others"]
    fits: NotRequired[Annotated[bool, "False if it could not be taken"]]
    reason: NotRequired[Annotated[str, "Why not"]]


class BlackBoxDetails(TypedDict):
    """The batches that were saved at a failure."""

    step: Annotated[int, "The step, as the recorder predicted it"]
    cause: Annotated[str, "The failure, such as `non-finite loss`"]


class RestoreDetails(TypedDict):
    """The snapshot that a replay has restored."""

    step: Annotated[int, "The snapshot's step"]


# Failures and the end of a process


class MessageDetails(TypedDict):
    """A warning or an exception."""

    message: Annotated[str, "The start of its text, without secrets"]


class ThreadStack(TypedDict):
    """Where one thread stood during a stall."""

    name: Annotated[str, "The thread's name"]
    frames: Annotated[list[list[Any]], "The file, line and function of each, innermost first"]


class StallDetails(TypedDict):
    """A process that has recorded nothing for a while."""

    seconds: Annotated[int, "How long it has been silent"]
    threads: Annotated[list[ThreadStack], "The stack of each thread"]


class GapDetails(TypedDict):
    """Something that could not be recorded."""

    cause: Annotated[str, "Why, as a sentence"]
    probe: NotRequired[Annotated[str | None, "The name of the probe or adapter that failed"]]
    unread: NotRequired[Annotated[str, "The role, such as `batch`, that was read only in part"]]


class PauseDetails(TypedDict):
    """A region in which tensors are not read."""

    cause: NotRequired[
        Annotated[str, "Why the recorder paused by itself. It then still reads batches and losses"]
    ]


class ExitDetails(TypedDict):
    """The end of a process."""

    status: Annotated[int, "Its exit status"]
