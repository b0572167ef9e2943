"""Lists what two runs set up differently, as their lowest ranks recorded it in step 0.

It also tells whether one of those differences changes how the runs round.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

from ranktrace._analyzer.compare.hyperparameters import distinct_groups, hyperparameter_changes
from ranktrace._analyzer.diff.layouts.step_view import RunScope, StepView, with_common_names
from ranktrace._analyzer.diff.sections import SetupDifference
from ranktrace._analyzer.diff.setup.files import RunFiles, config_differences, source_differences
from ranktrace._analyzer.diff.setup.layout import describe_parameter_layout, micro_batches
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind

# These environment variables say where a process ran, and differ between any two jobs.
_INCIDENTAL_VARIABLE = re.compile(
    r"RANK|WORLD_SIZE|^MASTER_|^TORCHELASTIC_|^SLURM_|^OMPI_|^PMI_|PATH$|_DIR$|^PYTHONHASHSEED$"
    r"|VISIBLE_DEVICES|^KMP_|^PET_|ERROR_HANDLING"
)
_LOADER_DETAILS = ("dataset", "length", "batch_size", "sampler", "shuffle", "seed", "workers")
# Stands for a seed that `trace pack` took out, which may or may not differ.
_HIDDEN = "hidden"
# The differences that change rounding, by topic and name.
_PLATFORM_REASONS = {
    ("version", "torch"): "the versions of torch differ",
    ("version", "triton"): "the versions of Triton differ",
    ("version", "CUDA"): "the versions of CUDA differ",
    ("version", "cuBLAS"): "the versions of cuBLAS differ",
    ("version", "cuDNN"): "the versions of cuDNN differ",
    ("version", "NCCL"): "the versions of NCCL differ",
    ("version", "flash_attn"): "the versions of flash-attn differ",
    ("version", "transformer_engine"): "the versions of TransformerEngine differ",
    ("platform", "device"): "the devices differ",
    ("platform", "machine"): "the processors differ",
    ("setting", "threads"): "the numbers of threads differ",
}


def setup_differences(
    runs: tuple[Run, Run], scopes: tuple[RunScope, RunScope]
) -> list[SetupDifference]:
    """Return all differences in the set-up of two runs, in the order in which they are shown."""
    our_scope, their_scope = with_common_names(*scopes)
    ours, theirs = our_scope.view(0), their_scope.view(0)
    our_files, their_files = RunFiles(runs[0], ours.rank), RunFiles(runs[1], theirs.rank)
    return [
        *config_differences(our_files, their_files),
        *_fact_differences(ours, theirs),
        *_hyperparameter_differences(ours.step, theirs.step),
        *_parameter_differences(ours, theirs),
        *source_differences(our_files, their_files),
    ]


def why_platforms_round_differently(setup: Iterable[SetupDifference]) -> str:
    """Return in words the first difference that changes rounding, or "" if there is none."""
    for topic, name, ours, theirs in setup:
        if ours and theirs and (topic, name) in _PLATFORM_REASONS:
            return _PLATFORM_REASONS[topic, name]
    return ""


def _fact_differences(our_view: StepView, their_view: StepView) -> Iterator[SetupDifference]:
    our_facts, their_facts = _facts(our_view), _facts(their_view)
    for topic, name in our_facts | their_facts:
        ours, theirs = our_facts.get((topic, name)), their_facts.get((topic, name))
        if ours == theirs or _HIDDEN in (ours, theirs):
            continue
        # An earlier release recorded fewer settings, so one that a side lacks may well be equal.
        if topic == "setting" and name != "gpu" and None in (ours, theirs):
            continue
        yield SetupDifference(topic, name, ours, theirs)


def _facts(view: StepView) -> dict[tuple[str, str], str]:
    """Return all that is known of a run's set-up as text, by topic and name."""
    rank, process = view.rank, view.rank.process
    split = micro_batches(view)
    forwards = view.step.training_forwards
    settings = rank.of_kind(Kind.SETTINGS)
    environment = process.get("environment", {})
    by_topic: dict[str, Mapping[str, object]] = {
        "layout": {
            "ranks": view.scope.world_size,
            "parameters": describe_parameter_layout(view),
            "micro-batches": split.number,
            "input": split.input_shape,
        },
        "command": {"arguments": shlex.join(process.get("argv", ()))},
        # h5py only writes the trace.
        "version": {**rank.versions, "CUDA": process.get("cuda"), "h5py": None},
        "platform": {"machine": process.get("machine"), "device": _device_types(rank)},
        "dtype": {"autocast": forwards[0].details["autocast"] if forwards else None},
        "setting": settings[0].details if settings else {},
        "environment": {k: v for k, v in environment.items() if not _INCIDENTAL_VARIABLE.search(k)},
        "class": _classes(rank),
        "seed": _seeds(view.step),
        "data": _loader_facts(view.step),
    }
    facts = {}
    for topic, values in by_topic.items():
        for name, value in values.items():
            if value not in (None, ""):
                facts[topic, name] = str(value)
    return facts


def _device_types(rank: Rank) -> str:
    types: set[str] = set()
    for model in rank.of_kind(Kind.MODEL):
        types.update(device.partition(":")[0] for device in model.details["devices"])
    return " ".join(sorted(types))


def _classes(rank: Rank) -> dict[str, str]:
    """Return the class names of a rank's optimizers, schedulers and gradient scalers."""
    classes: dict[str, str] = {}
    for kind in (Kind.OPTIMIZER, Kind.SCHEDULER, Kind.SCALER):
        names = [event.subject.partition("#")[0] for event in rank.of_kind(kind)]
        classes[kind] = ", ".join(dict.fromkeys(names))
    return classes


def _seeds(step: Step) -> dict[str, str]:
    """Return all seeds that each generator was given."""
    seeds: dict[str, str] = {}
    for event in step.of_kind(Kind.SEED):
        earlier, seed = seeds.get(event.subject), event.details["seed"]
        if event.details.get("seed_hidden") or earlier == _HIDDEN:
            seeds[event.subject] = _HIDDEN
        elif seed is not None:
            seeds[event.subject] = str(seed) if earlier is None else f"{earlier}, {seed}"
    return seeds


def _loader_facts(step: Step) -> dict[str, object]:
    """Describe the last DataLoader that was started before the first update."""
    passes = step.of_kind(Kind.LOADER_PASS)
    if not passes:
        return {}
    details = passes[-1].details
    facts: dict[str, object] = {name: details.get(name) for name in _LOADER_DETAILS}
    if details.get("seed_hidden"):
        facts["seed"] = _HIDDEN
    return facts


def _hyperparameter_differences(ours: Step, theirs: Step) -> Iterator[SetupDifference]:
    for change in hyperparameter_changes(distinct_groups([ours]), distinct_groups([theirs])):
        yield SetupDifference("hyperparameter", change.name, change.old, change.new)


def _parameter_differences(our_view: StepView, their_view: StepView) -> Iterator[SetupDifference]:
    ours = our_view.weights_before.first_versions()
    theirs = their_view.weights_before.first_versions()
    our_names = ours.keys() | our_view.weights_before.incomplete
    their_names = theirs.keys() | their_view.weights_before.incomplete
    only_ours, only_theirs = _describe_extra(ours, their_names), _describe_extra(theirs, our_names)
    if (only_ours or only_theirs) and our_names and their_names:
        yield SetupDifference("parameter", "only here", only_ours, only_theirs)

    shared = [name for name in ours if name in theirs]
    shapes = {name: (str(ours[name].shape), str(theirs[name].shape)) for name in shared}
    yield from _grouped_by_values("parameter", shapes)
    dtypes = {name: (ours[name].dtype, theirs[name].dtype) for name in shared}
    yield from _grouped_by_values("dtype", dtypes)

    our_frozen, their_frozen = _frozen_parameters(our_view), _frozen_parameters(their_view)
    only_ours = _describe_extra(our_frozen, their_frozen)
    only_theirs = _describe_extra(their_frozen, our_frozen)
    if only_ours or only_theirs:
        yield SetupDifference("parameter", "frozen", only_ours, only_theirs)


def _grouped_by_values(
    topic: str, values_by_name: Mapping[str, tuple[str, str]]
) -> Iterator[SetupDifference]:
    """Yield one difference for all parameters that have the same two unequal values."""
    names_by_values: dict[tuple[str, str], list[str]] = {}
    for name, (ours, theirs) in values_by_name.items():
        if ours != theirs:
            names_by_values.setdefault((ours, theirs), []).append(name)
    for (ours, theirs), names in names_by_values.items():
        yield SetupDifference(topic, some_of(names, 1), ours, theirs)


def _frozen_parameters(view: StepView) -> list[str]:
    names: list[str] = []
    for model in view.step.of_kind(Kind.MODEL):
        names += [name.removeprefix(view.scope.prefix) for name in model.details["frozen"]]
    return names


def _describe_extra(own: Iterable[str], other: Iterable[str]) -> str | None:
    """Name some of the parameters in `own` that `other` lacks. None if there are none."""
    others = set(other)
    return some_of([name for name in own if name not in others]) or None
