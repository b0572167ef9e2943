"""Decides which findings a gap in the trace makes doubtful, so that the engine can withhold them.

A trace has a gap where a probe failed, where the program paused the recording, or where the file is
cut short. A gap matters only to the rules that read what is missing. A built-in rule reads the
probes of its category, which are listed here, and those in its own `also_reads`.
"""

from ranktrace._analyzer.check.finding import Category, Fault
from ranktrace._analyzer.check.rule import Probe, Rule
from ranktrace._analyzer.trace.events import GapEvent, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind, Role

_UPDATE_PROBES = {Probe.AUTOGRAD, Probe.OPTIMIZERS}
_TRAINING_PROBES = _UPDATE_PROBES | {Probe.MODULES}
_REPLICA_PROBES = _TRAINING_PROBES | {
    Probe.COLLECTIVES,
    Probe.DDP,
    Probe.PARAMETERS,
    Probe.CHECKPOINTS,
    Probe.SCALER,
}
_PROBES_BY_CATEGORY = {
    Category.SYNC: _REPLICA_PROBES,
    Category.REPLICA: _REPLICA_PROBES,
    Category.COLLECTIVE: {
        Probe.COLLECTIVES,
        Probe.DDP,
        Probe.ENDING,
        Probe.OTHER_TRANSPORTS,
        Probe.WATCHDOG,
    },
    Category.UPDATE: _UPDATE_PROBES,
    Category.SCHEDULE: _UPDATE_PROBES | {Probe.SCHEDULERS, Probe.CHECKPOINTS},
    Category.PRECISION: _UPDATE_PROBES | {Probe.SCALER},
    Category.NUMERICS: _UPDATE_PROBES | {Probe.SCALER},
    Category.LOSS: {Probe.AUTOGRAD},
    Category.DATA: _TRAINING_PROBES | {Probe.DATA},
    Category.MODE: _TRAINING_PROBES | {Probe.EVALUATION},
    Category.CHECKPOINT: _TRAINING_PROBES | {Probe.CHECKPOINTS},
    Category.DETERMINISM: _TRAINING_PROBES | {Probe.SEEDS},
}

# What these probes record only adds a line to a finding, or serves a replay.
PROBES_THAT_NO_RULE_READS = frozenset(
    {
        "black_box",
        "checkpoint_marks",
        "devices",
        "keeping",
        "ops",
        "python_warnings",
        "snapshots",
        "switches",
        "versions",
    }
)
_KNOWN_PROBES = PROBES_THAT_NO_RULE_READS | set(Probe)

# A pause keeps the calls and leaves out their tensors, which the rules of these categories ignore.
_CATEGORIES_WITHOUT_TENSORS = (Category.LOSS, Category.SCHEDULE, Category.COLLECTIVE)
# A pause that the recorder makes for lack of a kernel keeps the batches and the losses.
_CATEGORIES_OF_SMALL_READINGS = (Category.DATA, Category.NUMERICS)
# The probe that would have read the tensors of each kind of call, had it not been paused.
_PROBE_OF_CALL: dict[str, Probe] = {
    Kind.BATCH: Probe.DATA,
    Kind.FORWARD: Probe.MODULES,
    Kind.BACKWARD: Probe.AUTOGRAD,
    Kind.OPTIMIZER_STEP: Probe.OPTIMIZERS,
    Kind.CLIP: Probe.CLIPPING,
    Kind.SCALE_LOSS: Probe.SCALER,
    Kind.COLLECTIVE: Probe.COLLECTIVES,
    Kind.LOAD_STATE: Probe.CHECKPOINTS,
    Kind.SEED: Probe.SEEDS,
}

_CATEGORIES_WITH_WEIGHTS = (
    Category.SYNC,
    Category.REPLICA,
    Category.UPDATE,
    Category.NUMERICS,
    Category.CHECKPOINT,
)

_BUILT_IN_RULES = "ranktrace._analyzer.rules."


def is_affected_by_gap(run: Run, rule: Rule, fault: Fault) -> bool:
    """Return whether a fault's step lacks something that its rule reads, on any of its ranks."""
    if rule.holds_despite_gaps:
        return False
    return any(_lacks_evidence(run.ranks[number], fault.step, rule) for number in fault.ranks)


def failed_probe_reason(run: Run, rule: Rule) -> str | None:
    """Return why a rule may have missed something, if a probe that it reads has failed."""
    for rank in run.ranks.values():
        for gap in rank.of_kind(Kind.GAP):
            if _affects(gap, rule):
                return f"the trace has a gap in step {gap.step}"
            if gap.details.get("unread") == Role.WEIGHT and _reads_weights(rule):
                return "a part of the weights cannot be read"
    return None


def _reads_weights(rule: Rule) -> bool:
    return rule.needs_good_run or rule.category in _CATEGORIES_WITH_WEIGHTS


def _lacks_evidence(rank: Rank, step: int, rule: Rule) -> bool:
    if rank.is_cut_short_before(step):
        return True
    if any(gap.step == step and _affects(gap, rule) for gap in rank.of_kind(Kind.GAP)):
        return True
    reads_tensors = rule.needs_good_run or rule.category not in _CATEGORIES_WITHOUT_TENSORS
    return reads_tensors and not _paused_probes(rank, step, rule).isdisjoint(_probes_read_by(rule))


def _affects(gap: GapEvent, rule: Rule) -> bool:
    if "unread" in gap.details:
        return False  # an unreadable part of a batch, for which the data rules allow themselves
    probe = gap.details.get("probe")
    if not isinstance(probe, str) or probe not in _KNOWN_PROBES:
        return True  # such as a framework's adapter, without which anything may be missing
    return probe in _probes_read_by(rule)


def _probes_read_by(rule: Rule) -> set[Probe]:
    # What a user's rule reads is unknown, and a comparison with a good run reads everything.
    is_built_in = rule.check.__module__.startswith(_BUILT_IN_RULES)
    if rule.needs_good_run or not is_built_in:
        return set(Probe)
    # Any call may be recorded by way of a graph's replay.
    return _PROBES_BY_CATEGORY[rule.category] | rule.also_reads | {Probe.CUDA_GRAPHS}


def _paused_probes(rank: Rank, step: int, rule: Rule) -> set[Probe]:
    """Return the probes that left out tensors in a step, because the recording was paused."""
    pauses = rank.of_kind(Kind.PAUSE)
    if rule.category in _CATEGORIES_OF_SMALL_READINGS and not rule.needs_good_run:
        pauses = [pause for pause in pauses if pause not in rank.reduced_stretches]
    if not pauses or step > rank.step_count:
        return set()
    probes = set()
    for event in rank.steps[step].events:
        if event.kind not in _PROBE_OF_CALL or not any(pause.spans(event) for pause in pauses):
            continue
        if is_kind(event, Kind.FORWARD) and not event.details["grad"]:
            probes.add(Probe.EVALUATION)
        else:
            probes.add(_PROBE_OF_CALL[event.kind])
    return probes
