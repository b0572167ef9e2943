"""Says why a replay is not exact: the software, the data, or the machine that it first ran on."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from analyzer.diff.comparison import Divergence
from analyzer.rank import Rank
from analyzer.report.describe import describe_divergence
from analyzer.words import some_of, span_of_ranks
from tracer.format.vocabulary import Kind, Role

from .attempts import Attempt, Workshop
from .climbing import Climb
from .faults import Fault, name_op
from .isolating import first_differing_op
from .orders import Watch
from .starts import start_from
from .verdict import is_a_share

_GIVEN = (Role.BATCH, Role.INPUT, Role.SAMPLE, Role.LOADED)
_FLAGS = {
    "convolution": "torch.backends.cudnn.deterministic = True",
    "cudnn": "torch.backends.cudnn.deterministic = True",
    "mm.": "CUBLAS_WORKSPACE_CONFIG=:4096:8",
}


@dataclass(frozen=True)
class Cause:
    kind: str  # source, data, environment, randomness, nondeterminism, corruption or unknown
    message: str
    names: Sequence[str] = ()  # of what has changed
    blame: Sequence[int] = ()
    fault: Fault | None = None


def find_cause(workshop: Workshop, climb: Climb) -> Cause:
    attempt, run = climb.watched, climb.watched.plan.run
    first = attempt.verdict.comparison.first
    assert first is not None
    if climb.disagreement:
        return _nondeterminism(workshop, climb)
    if names := [run.short_path(file) for file in attempt.plan.changed_sources]:
        return Cause("source", f"The source has changed: {some_of(names, 5)}.", names)
    if names := [
        *changed_files(attempt, attempt.plan.launch.started),
        *attempt.plan.leftovers.lost,
    ]:
        message = f"The script reads files that have changed since: {some_of(names, 5)}."
        return Cause("data", message, names)
    if names := list(dict.fromkeys(_changed_environment(attempt))):
        return Cause("environment", f"The environment differs: {'; '.join(names[:6])}.", names)
    if attempt.start.snapshots and (first.step == attempt.start.step or not first.tensors):
        message = "The snapshot lacks some of the script's state, or what it reads has changed."
        return Cause("unknown", message)
    if first.role in _GIVEN or (first.step == 0 and first.role in (Role.WEIGHT, Role.BUFFER)):
        return Cause("data", "The script gets other data than it did, from no file that it opens.")
    return _corruption(climb, first)


def _corruption(climb: Climb, first: Divergence) -> Cause:
    attempt = climb.watched
    comparison, ranks = attempt.verdict.comparison, attempt.plan.last_calls
    if climb.repeat is None:
        return Cause("unknown", "To tell why, it must be repeated.")
    alike = (d for d in comparison.divergences if (d.step, d.role) == (first.step, first.role))
    blame = sorted({each.rank for each in alike})
    if senders := _senders(attempt, first):
        blame, first = sorted({each.rank for each in senders}), senders[0]
    if doubt := _doubt(attempt, first):
        return Cause("unknown", f"Two replays agree with each other, but {doubt}.")
    is_shared = len(blame) == len(attempt.plan.run.ranks) > 1
    if not first.tensors or is_shared or len(ranks) < len(attempt.plan.run.ranks):
        return Cause(
            "unknown",
            "Two replays agree with each other, and no source file, data file or version has "
            "changed. The script depends on something else, such as the time or a variable of the "
            "environment, or the fault lay on a rank that was not compared.",
        )
    what = describe_divergence(comparison, first)
    doubt = " It may also be state that snapshots lack." if attempt.start.snapshots else ""
    message = (
        f"The recorded run went wrong on {span_of_ranks(blame)} in step {first.step}. Two replays "
        f"agree with each other, and with the recording until {what}, though "
        "all before it was equal. That is the mark of faulty hardware or of a stray write, "
        f"unless the script depends on something unrecorded, such as the time.{doubt}"
    )
    return Cause("corruption", message, blame=blame)


def _senders(attempt: Attempt, first: Divergence) -> list[Divergence]:
    """A sharded gradient is first read after its reduction, on a rank that may not be at fault."""
    sent = [
        each
        for each in filter(is_a_share, attempt.verdict.incidental)
        if each.step == first.step and each.event.subject in ("reduce_scatter", "all_reduce")
    ]
    if first.role not in (Role.GRADIENT, Role.APPLIED_GRADIENT, Role.OUTPUT) or not sent:
        return []

    def turn(each: Divergence) -> int:
        step = attempt.plan.run.ranks[each.rank].steps[each.step]
        return step.of_kind(Kind.COLLECTIVE).index(each.event)

    sent = [each for each in sent if first.role != Role.OUTPUT or each.event.inside(Kind.FORWARD)]
    return [each for each in sent if turn(each) == min(map(turn, sent))]


def _doubt(attempt: Attempt, first: Divergence) -> str:
    """What else would look like corruption."""
    run = attempt.plan.run
    rank = run.ranks[first.rank]
    if run.missing_ranks:
        return f"there is no trace of {span_of_ranks(run.missing_ranks)} to hold them against"
    if rank.is_blind_in(first.step):
        return f"the recording has a gap in step {first.step}"
    settings = [event.details for event in rank.of_kind(Kind.SETTINGS)]
    is_compiled = attempt.reports.get(first.rank, {}).get("compiled")
    is_tuned = any(s.get("gpu") and (s.get("cudnn_benchmark") or is_compiled) for s in settings)
    if is_tuned and first.step == attempt.start.step:
        return "cudnn.benchmark or torch.compile may have chosen other kernels than it did then"
    return ""


def _nondeterminism(workshop: Workshop, climb: Climb) -> Cause:
    """Watches, twice, the step in which two attempts first differed."""
    assert climb.disagreement is not None
    watched, step = climb.watched, climb.disagreement.step
    plan = watched.plan.until(step)
    start = start_from(plan, watched.start.method, watched.start.snapshots)
    pair = [a for a in (watched, climb.repeat) if a and a.plan.step == step and a.watch.ops]
    while len(pair) < 2:
        pair.append(workshop.attempt(plan, start, Watch(), "Finding the op"))
    ours, theirs = (each.trace.ranks if each.trace else {} for each in pair)
    found = {n: op for n in ours if n in theirs and (op := first_differing_op(ours[n], theirs[n]))}
    opening = f"Two replays differ from each other, from step {step}."
    for rank, (seen, has_equal_inputs) in found.items():
        if has_equal_inputs and not seen.get("random"):
            flag = next((flag for part, flag in _FLAGS.items() if part in seen["op"]), None)
            remedy = "torch.use_deterministic_algorithms(True)" + (f" and {flag}" if flag else "")
            advice = f"Record with --deterministic, which sets {remedy}."
            if not seen["op"].startswith("aten."):
                advice = "It is not one of torch's own, so no flag of torch's makes it repeatable."
            message = f"{name_op(seen)} gives different results for equal inputs."
            fault = Fault("nondeterminism", message, rank, seen)
            return Cause("nondeterminism", f"{opening} {message} {advice}", fault=fault)
    if climb.disagreement.kind == Kind.BATCH or found:
        ops = [name_op(seen) for seen, _ in found.values()]
        where = "in the batch" if climb.disagreement.kind == Kind.BATCH else f"in {ops[0]}"
        return Cause(
            "randomness",
            f"{opening} It first shows {where}, and comes from outside torch's ops: the clock, "
            "os.urandom, the order of threads, a collective or a compiled kernel.",
        )
    advice = "Which op is to blame did not show again. Record with --deterministic."
    return Cause("nondeterminism", f"{opening} {advice}")


def changed_files(attempt: Attempt, since: float) -> list[str]:
    """Those that the script read, but for what it wrote itself."""
    plan = attempt.plan
    ours = (plan.run.path, attempt.mailbox.folder.parents[1])
    return [
        plan.run.short_path(path)
        for path in attempt.files_read()
        if os.path.isfile(path) and os.path.getmtime(path) > since
        if not any(path.startswith(f"{os.path.abspath(folder)}/") for folder in ours)
        if not plan.leftovers.covers(path)
    ]


def _changed_environment(attempt: Attempt) -> Iterator[str]:
    for number, rank in attempt.trace.ranks.items() if attempt.trace else ():
        if number in attempt.plan.run.ranks:
            then, now = _environment(attempt.plan.run.ranks[number]), _environment(rank)
            for name in then.keys() & now.keys():
                if then[name] != now[name]:
                    yield f"{name} was {then[name]} and is {now[name]}"


def _environment(rank: Rank) -> dict[str, object]:
    process = rank.process
    settings = next((event.details for event in rank.of_kind(Kind.SETTINGS)), {})
    machine = {"the processor": process.get("machine"), "CUDA": process.get("cuda")}
    versions = {name: v for name, v in process.get("versions", {}).items() if name != "h5py"}
    return versions | machine | settings
