"""What two runs set up differently, and whether that alone changes how they round."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher

from ranktrace._analyzer.compare.hyperparameters import hyperparameter_changes
from ranktrace._analyzer.compare.unsharded import Whole
from ranktrace._analyzer.diff.hyperparameters import groups_of
from ranktrace._analyzer.diff.layouts.global_batch import first_input, global_batch, mismatch
from ranktrace._analyzer.diff.layouts.step_view import RunScope, StepView, with_common_names
from ranktrace._analyzer.diff.sections import SetupDifference
from ranktrace._analyzer.diff.setup.files import config_differences, file_name
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.vocabulary import Kind, Note

# These say where a process ran, and differ between any two jobs.
_INCIDENTAL = re.compile(
    r"RANK|WORLD_SIZE|^MASTER_|^TORCHELASTIC_|^SLURM_|^OMPI_|^PMI_|PATH$|_DIR$|^PYTHONHASHSEED$"
    r"|VISIBLE_DEVICES|^KMP_|ERROR_HANDLING"
)
_OF_A_LOADER = ("dataset", "length", "batch_size", "sampler", "shuffle", "seed", "workers")
_HIDDEN = "hidden"  # a seed that `trace pack` took out, which may or may not differ
_PLATFORM = {
    ("version", "torch"): "the versions of torch differ",
    ("version", "triton"): "the versions of Triton differ",
    ("version", "CUDA"): "the versions of CUDA differ",
    ("platform", "device"): "the devices differ",
    ("platform", "machine"): "the processors differ",
    ("setting", "threads"): "the numbers of threads differ",
}

_Facts = dict[tuple[str, str], str]


def setup_differences(
    runs: tuple[Run, Run], scopes: tuple[RunScope, RunScope]
) -> list[SetupDifference]:
    a, b = (scope.view(0) for scope in with_common_names(*scopes))
    ours, theirs = _facts(a), _facts(b)
    found = [
        SetupDifference(*key, ours.get(key), theirs.get(key))
        for key in {**ours, **theirs}
        if ours.get(key) != theirs.get(key)
        if _HIDDEN not in (ours.get(key), theirs.get(key))
        # An earlier release recorded fewer settings.
        if key[0] != "setting" or key[1] == "gpu" or (key in ours and key in theirs)
    ]
    found += [
        SetupDifference("hyperparameter", *change[:3])
        for change in hyperparameter_changes(groups_of(a.step), groups_of(b.step))
    ]
    ranks = a.rank, b.rank
    return [*config_differences(runs, ranks), *found, *_parameters(a, b), *_sources(runs, ranks)]


def why_platforms_round_differently(setup: list[SetupDifference]) -> str:
    keys = (each[:2] for each in setup if each.a and each.b)
    return next((_PLATFORM[key] for key in keys if key in _PLATFORM), "")


def why_layouts_differ(ours: RunScope, theirs: RunScope) -> str:
    """Empty if each rank does what its namesake does."""
    a, b = (scope.view(0) for scope in with_common_names(ours, theirs))
    if ours.is_local:
        return ""
    if _world_size(a) != _world_size(b):
        return "the numbers of ranks differ"
    number = min({r.number for r in ours.ranks} & {r.number for r in theirs.ranks}, default=None)
    if number is None:
        return ""
    own = [[r for r in view.scope.ranks if r.number == number] for view in (a, b)]
    a, b = (
        view.scope._replace(ranks=ranks, is_local=True).view(0)
        for view, ranks in zip((a, b), own, strict=True)
    )
    for x, y in ((a.weights_before, b.weights_before), (a.gradients, b.gradients)):
        if any(_cut(x.wholes[n][0]) != _cut(y.wholes[n][0]) for n in x.wholes if n in y.wholes):
            return "the parameters are spread differently"
    counts, sizes = zip(*map(_micro_batches, (a, b)), strict=True)
    is_split = all(counts) and counts[0] != counts[1] and sizes[0] != sizes[1]
    return "the batch is split differently" if is_split else ""


def deals_samples_differently(ours: RunScope, theirs: RunScope) -> bool:
    """Whether the same global batch is given out in other shares, or in another order."""
    a, b = (global_batch(scope.view(0)) for scope in (ours, theirs))
    if not a or not b or ours.is_local:
        return False
    shares = [[tensor.hash for tensor in batch.inputs] for batch in (a, b)]
    return shares[0] != shares[1] and mismatch(a, b, 0.0) is None


def _cut(whole: Whole) -> object:
    piece = whole.pieces[0]
    return piece.reading.replicas, piece.place if piece.whole_shape != piece.shape else None


def _world_size(view: StepView) -> int:
    return max(rank.world_size for rank in view.scope.ranks)


def _micro_batches(view: StepView) -> tuple[int, list[int] | None]:
    inputs = (first_input(forward) for forward in view.step.training_forwards[:1])
    return len(view.step.of_kind(Kind.BACKWARD)), next(
        (t.layout["shape"] for t in inputs if t), None
    )


def _facts(view: StepView) -> _Facts:
    rank, process = view.rank, view.rank.process
    count, shape = _micro_batches(view)
    versions = process.get("versions", {}) | {"CUDA": process.get("cuda"), "h5py": None}
    devices = {d.partition(":")[0] for e in rank.of_kind(Kind.MODEL) for d in e.details["devices"]}
    forwards = view.step.training_forwards
    facts: dict[tuple[str, str], object] = {
        ("layout", "ranks"): _world_size(view),
        ("layout", "parameters"): _spread(view),
        ("layout", "micro-batches"): count,
        ("layout", "input"): shape,
        ("command", "arguments"): shlex.join(process.get("argv", ())),
        **{("version", name): version for name, version in versions.items()},
        ("platform", "machine"): process.get("machine"),
        ("platform", "device"): " ".join(sorted(devices)),
        ("dtype", "autocast"): next((e.details["autocast"] for e in forwards), None),
    }
    for event in rank.of_kind(Kind.SETTINGS)[:1]:
        facts |= {("setting", name): value for name, value in event.details.items()}
    for name, value in process.get("environment", {}).items():
        facts["environment", name] = None if _INCIDENTAL.search(name) else value
    for kind in (Kind.OPTIMIZER, Kind.SCHEDULER, Kind.SCALER):
        classes = (event.subject.partition("#")[0] for event in rank.of_kind(kind))
        facts["class", kind] = ", ".join(dict.fromkeys(classes))
    for event in view.step.of_kind(Kind.SEED):
        earlier, seed = facts.get(("seed", event.subject)), event.details["seed"]
        if event.details.get("seed_hidden") or earlier == _HIDDEN:
            facts["seed", event.subject] = _HIDDEN
        elif seed is not None:
            facts["seed", event.subject] = seed if earlier is None else f"{earlier}, {seed}"
    for event in view.step.of_kind(Kind.LOADER_PASS)[-1:]:
        facts |= {("data", name): event.details.get(name) for name in _OF_A_LOADER}
        if event.details.get("seed_hidden"):
            facts["data", "seed"] = _HIDDEN
    return {key: str(value) for key, value in facts.items() if value not in (None, "")}


def _spread(view: StepView) -> str:
    def is_sharded(wholes: Mapping[str, list[Whole]]) -> list[bool]:
        return ["whole_shape" in each[0].pieces[0].tensor.layout for each in wholes.values()]

    weights = view.weights_before
    sharded = sum(is_sharded(weights.wholes)) + len(weights.incomplete)
    if sharded:
        return f"{sharded} of {len(weights.wholes) + len(weights.incomplete)} sharded"
    if any(is_sharded(view.gradients.wholes)):
        return "replicated, with sharded gradients"
    is_replicated = any(each[0].pieces[0].reading.replicas for each in weights.wholes.values())
    return "replicated" if is_replicated else "whole"


def _parameters(a: StepView, b: StepView) -> Iterator[SetupDifference]:
    ours, theirs = ({n: each[0] for n, each in v.weights_before.wholes.items()} for v in (a, b))
    known = [w.keys() | v.weights_before.incomplete for w, v in ((ours, a), (theirs, b))]
    alone = _only_in(ours, known[1]), _only_in(theirs, known[0])
    if any(alone) and all(known):
        yield SetupDifference(
            "parameter", "only here", *(some_of(names) or None for names in alone)
        )
    for topic, facet in (("parameter", "shape"), ("dtype", "dtype")):
        kinds: dict[tuple[str, str], list[str]] = {}
        for name in (name for name in ours if name in theirs):
            values = str(getattr(ours[name], facet)), str(getattr(theirs[name], facet))
            if values[0] != values[1]:
                kinds.setdefault(values, []).append(name)
        yield from (
            SetupDifference(topic, some_of(names, 1), *values) for values, names in kinds.items()
        )
    frozen = [
        [
            name.removeprefix(view.scope.prefix)
            for model in view.step.of_kind(Kind.MODEL)
            for name in model.details["frozen"]
        ]
        for view in (a, b)
    ]
    alone = _only_in(*frozen), _only_in(*reversed(frozen))
    if any(alone):
        yield SetupDifference("parameter", "frozen", *(some_of(names) or None for names in alone))


def _only_in(own: Iterable[str], other: Iterable[str]) -> list[str]:
    others = set(other)
    return [name for name in own if name not in others]


def _sources(runs: tuple[Run, Run], ranks: tuple[Rank, Rank]) -> Iterator[SetupDifference]:
    """The first lines that differ in each file that both ran."""
    files = [
        {file_name(run, file): file for file in rank.file.named_notes(Note.SOURCE)}
        for run, rank in zip(runs, ranks, strict=True)
    ]
    for name in (name for name in files[0] if name in files[1]):
        if (runs[0].source(files[0][name]) or {}).get("config"):
            continue
        ours, theirs = (run.source_lines(each[name]) for run, each in zip(runs, files, strict=True))
        if not ours or not theirs:  # packed without its source
            notes = (run.source(each[name]) or {} for run, each in zip(runs, files, strict=True))
            if len(set(digests := [note.get("sha256", "")[:12] for note in notes]) - {""}) > 1:
                yield SetupDifference("source", name, *(f"sha256 {digest}" for digest in digests))
        elif ours != theirs:
            edits = [
                e for e in SequenceMatcher(None, ours, theirs).get_opcodes() if e[0] != "equal"
            ]
            _, a, end_a, b, end_b = edits[0]
            more = f" and {counted(len(edits) - 1, 'more place')}" if edits[1:] else ""
            lines = (_first_text(ours[a:end_a]), _first_text(theirs[b:end_b]))
            yield SetupDifference("source", f"{name}:{a + 1}{more}", *lines)


def _first_text(lines: list[str]) -> str | None:
    return next((line.strip() for line in lines if line.strip()), None)
