"""Says why a replay is not exact: the software, the data, or the machine that it first ran on."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ranktrace._analyzer.diff.result import Divergence
from ranktrace._analyzer.report.content.describe import describe_divergence
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.words import some_of, span_of_ranks
from ranktrace._replay.attempt.runner import Attempt, Workshop
from ranktrace._replay.fallback import Climb
from ranktrace._replay.fault import Fault, name_op
from ranktrace._replay.isolate.find_fault import first_differing_op
from ranktrace._replay.mailbox import Watch
from ranktrace._replay.planning.starts import start_from
from ranktrace._replay.unrecorded import unrecorded_inputs
from ranktrace._replay.verify import first_disagreement, is_a_share
from ranktrace._tracer.format.vocabulary import Kind, Role

_GIVEN = (Role.BATCH, Role.INPUT, Role.SAMPLE, Role.LOADED)
_FLAGS = {
    "convolution": "torch.backends.cudnn.deterministic = True",
    "cudnn": "torch.backends.cudnn.deterministic = True",
    "mm.": "CUBLAS_WORKSPACE_CONFIG=:4096:8",
}
_SNAPSHOT_DOUBT = (
    "The snapshot may lack some of the script's state. A re-run from the start, which --full "
    "allows, would tell."
)
_RECORD_AGAIN = "Record the job again, and compare the two runs with `trace diff`."


@dataclass(frozen=True)
class Cause:
    kind: str  # source, data, environment, randomness, nondeterminism, corruption or unknown
    message: str
    names: Sequence[str] = ()  # of what has changed, or was not recorded
    blame: Sequence[int] = ()
    fault: Fault | None = None
    ruled_out: Sequence[str] = ()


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
    if "seeds" in run.left_out:
        doubt = (
            "The run was packed without its seeds, so its random draws may be others. Replay the "
            "original, or a pack that was made with --tensors."
        )
        return _unknown(climb, doubt)
    if attempt.start.snapshots and (first.step == attempt.start.step or not first.tensors):
        return _unknown(climb, _SNAPSHOT_DOUBT)
    if first.role in _GIVEN or (first.step == 0 and first.role in (Role.WEIGHT, Role.BUFFER)):
        return Cause("data", "The script gets other data than it did, from no file that it opens.")
    return _corruption(workshop, climb, first)


def _corruption(workshop: Workshop, climb: Climb, first: Divergence) -> Cause:
    """Blames the machine only if nothing is left that could explain the difference."""
    attempt = climb.watched
    comparison = attempt.verdict.comparison
    if climb.repeat is None:
        return _unknown(climb, "To tell why, it must be repeated, which --full allows.")
    alike = (d for d in comparison.divergences if (d.step, d.role) == (first.step, first.role))
    blame = sorted({each.rank for each in alike})
    if senders := _senders(attempt, first):
        blame, first = sorted({each.rank for each in senders}), senders[0]
    if attempt.start.snapshots:
        return _unknown(climb, _SNAPSHOT_DOUBT)

    watch = Watch(ops=False, inputs=True)
    third = workshop.attempt(climb.repeat.plan, climb.repeat.start, watch, "Listing its inputs")
    if third.trace and (names := unrecorded_inputs(third)):
        doubt = (
            f"The step may depend on what was not recorded: {some_of(names, 5)}. Replay with "
            "that as it was, or record again without it."
        )
        return _unknown(climb, doubt, names)
    if doubt := _doubt(attempt, first, blame) or _doubt_from_third(attempt, third):
        return _unknown(climb, doubt)
    message = (
        f"The recorded run went wrong on {span_of_ranks(blame)} in step {first.step}. Two "
        "replays agree with each other, and with every earlier step of the recording, until "
        f"{describe_divergence(comparison, first)}. The script's Python code reads nothing that "
        "was not recorded. That is the mark of faulty hardware or of a stray write."
    )
    return Cause("corruption", message, blame=blame, ruled_out=[*_ruled_out(climb), "other inputs"])


def _unknown(climb: Climb, doubt: str, names: Sequence[str] = ()) -> Cause:
    ruled_out = _ruled_out(climb)
    message = f"The cause is not known. {doubt} Ruled out: {some_of(ruled_out, len(ruled_out))}."
    return Cause("unknown", message, names, ruled_out=ruled_out)


def _ruled_out(climb: Climb) -> list[str]:
    """What `find_cause` has looked for before it comes to an unknown cause or to corruption."""
    checked = ["changes to recorded source files", "newer data files", "other versions or settings"]
    if climb.repeat is not None and climb.repeat.trace is not None:
        checked.append("nondeterminism between two replays")
    return checked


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


def _doubt(attempt: Attempt, first: Divergence, blame: Sequence[int]) -> str:
    """What else would look like corruption, and what to try."""
    run = attempt.plan.run
    if run.missing_ranks:
        absent = span_of_ranks(run.missing_ranks)
        return f"There is no trace of {absent} to compare. Add its files to the run."
    if len(attempt.plan.last_calls) < len(run.ranks):
        return "It may lie on a rank that was not compared. Replay without --rank."
    if any(rank.has_gap_in(first.step) for rank in run.ranks.values()):
        return f"The recording has a gap in step {first.step}, which `trace check` describes."
    for each in attempt.verdict.incidental:
        if each.kind == "rng" and each.step <= first.step:
            return f"A random generator has another state in step {each.step}. Seed it."
    if not first.tensors:
        return f"The script takes another course, and not only other values. {_RECORD_AGAIN}"
    if len(blame) == len(run.ranks) > 1:
        return f"All ranks differ at once, which a fault of one does not explain. {_RECORD_AGAIN}"
    settings = [event.details for event in run.ranks[first.rank].of_kind(Kind.SETTINGS)]
    is_compiled = attempt.reports.get(first.rank, {}).get("compiled")
    if any(s.get("gpu") and (s.get("cudnn_benchmark") or is_compiled) for s in settings):
        return "cudnn.benchmark or torch.compile may have chosen other kernels. Record without."
    if first.step == 0:
        return f"No step shows that the replay computes as the recording did. {_RECORD_AGAIN}"
    return ""


def _doubt_from_third(attempt: Attempt, third: Attempt) -> str:
    if third.trace is None or third.ending.shortfall:
        return f"A replay that was to list the script's inputs failed. {_RECORD_AGAIN}"
    if any(report.get("compiled") for report in attempt.reports.values()):
        return ""  # the third ran without torch.compile, and so may round differently
    if first_disagreement(third.plan, third.start, attempt.trace, third.trace):
        return "A third replay differs from the first two. Record with --deterministic."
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
