"""Which rules rest on which probes, so that a gap withholds only the findings that it affects."""

from ranktrace._analyzer.check.finding import Category, Fault
from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind

# Probes go by their files in tracer/probes and tracer/adapters. "evaluation" stands for forward
# passes without gradients, which a pause may cover by themselves.
_UPDATES = {"autograd", "optimizers"}
_TRAINING = _UPDATES | {"modules"}
_REPLICAS = _TRAINING | {"collectives", "ddp", "parameters", "checkpoints", "scaler"}
_BY_CATEGORY = {
    Category.SYNC: _REPLICAS,
    Category.REPLICA: _REPLICAS,
    Category.COLLECTIVE: {"collectives", "ddp", "ending", "watchdog"},
    Category.UPDATE: _UPDATES,
    Category.SCHEDULE: _UPDATES | {"schedulers", "checkpoints"},
    Category.PRECISION: _UPDATES | {"scaler"},
    Category.NUMERICS: _UPDATES | {"scaler"},
    Category.LOSS: {"autograd"},
    Category.DATA: _TRAINING | {"data"},
    Category.MODE: _TRAINING | {"evaluation"},
    Category.CHECKPOINT: _TRAINING | {"checkpoints"},
    Category.DETERMINISM: _TRAINING | {"seeds"},
}
_BESIDES = {
    "autocast-spans-update": {"modules", "autocast"},
    "backward-through-collective": {"autograd"},
    "clip-before-backward": {"clipping"},
    "collective-wrong-result": _UPDATES,
    "dead-units": {"modules"},
    "evaluation-in-train-mode": {"data"},
    "exploding-gradients": {"clipping"},
    "gather-cuts-gradient": {"autograd", "modules", "data"},
    "gradients-discarded": {"modules", "scaler"},
    "gradients-still-scaled": {"clipping"},
    "gradients-wrongly-scaled": {"clipping"},
    "non-finite": {"modules"},
    "parameter-not-optimized": {"modules", "parameters", "checkpoints"},
    "parameter-without-gradient": {"modules", "parameters"},
    "ranks-differ-in-setup": {"settings"},
    "reseeded-every-step": {"checkpoints"},
    "resume-without-optimizer-state": {"data"},
    "resume-without-scheduler-state": {"schedulers"},
    "same-noise-on-all-ranks": {"data"},
    "scaler-recreated": {"checkpoints"},
    "schedule-unfinished": {"data"},
    "shuffle-repeats": {"checkpoints"},
    "slow-rank": {"autograd"},
    "update-has-no-effect": {"modules"},
    "updates-round-away": {"modules"},
    "vanishing-gradients": {"clipping"},
}
_ALL = set[str]().union(*_BY_CATEGORY.values(), *_BESIDES.values())
# What these record only adds a line to a finding, or serves a replay.
_NO_EVIDENCE = {
    "black_box",
    "devices",
    "keeping",
    "ops",
    "python_warnings",
    "snapshots",
    "switches",
}

# A pause keeps the calls and leaves out their tensors. These rules read none.
_CATEGORIES_WITHOUT_TENSORS = (Category.LOSS, Category.SCHEDULE, Category.COLLECTIVE)
_PAUSED_PROBES: dict[str, str] = {
    Kind.BATCH: "data",
    Kind.FORWARD: "modules",
    Kind.BACKWARD: "autograd",
    Kind.OPTIMIZER_STEP: "optimizers",
    Kind.CLIP: "clipping",
    Kind.SCALE_LOSS: "scaler",
    Kind.COLLECTIVE: "collectives",
    Kind.LOAD_STATE: "checkpoints",
    Kind.SEED: "seeds",
}


def is_affected_by_gap(run: Run, rule: Rule, fault: Fault) -> bool:
    """Whether the fault's step lacks something that the rule goes by."""
    if rule.name == "rank-crashed":  # its only evidence is the exception, which is there
        return False
    for number in fault.ranks:
        rank = run.ranks[number]
        if rank.is_cut_short_before(fault.step):
            return True
        for gap in rank.of_kind(Kind.GAP):
            if gap.step == fault.step and _affects(gap, rule):
                return True
        reads_tensors = rule.category not in _CATEGORIES_WITHOUT_TENSORS or rule.needs_good_run
        if reads_tensors and _paused_probes(rank, fault.step) & _probes_of(rule):
            return True
    return False


def failed_probe_reason(run: Run, rule: Rule) -> str | None:
    """Why a rule that found nothing may have missed something, if a probe of its has failed."""
    for rank in run.ranks.values():
        for gap in rank.of_kind(Kind.GAP):
            if _affects(gap, rule):
                return f"the trace has a gap in step {gap.step}"
    return None


def _affects(gap: Event, rule: Rule) -> bool:
    if "unread" in gap.details:  # the rules on data allow for that themselves
        return False
    probe = gap.details.get("probe")
    if not isinstance(probe, str) or probe not in _ALL | _NO_EVIDENCE:
        return True  # as in a framework's adapter, where anything may be missing
    return probe in _probes_of(rule)


def _probes_of(rule: Rule) -> set[str]:
    """What the user's own rules read is unknown, and a comparison of two runs reads everything."""
    is_ours = rule.check.__module__.startswith("ranktrace._analyzer.rules.")
    if rule.needs_good_run or not is_ours:
        return _ALL
    return _BY_CATEGORY[rule.category] | _BESIDES.get(rule.name, set())


def _paused_probes(rank: Rank, step: int) -> set[str]:
    pauses, probes = rank.of_kind(Kind.PAUSE), set[str]()
    if not pauses or step > rank.step_count:
        return probes
    for event in rank.steps[step].events:
        if event.kind in _PAUSED_PROBES and any(pause.spans(event) for pause in pauses):
            is_evaluation = event.kind == Kind.FORWARD and not event.details["grad"]
            probes.add("evaluation" if is_evaluation else _PAUSED_PROBES[event.kind])
    return probes
