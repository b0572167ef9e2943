"""The evidence that rules can ask for. Each says what a run lacks, or None."""

from ranktrace._analyzer.check.rule import Need
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.distributed.replicas.sync_points import sync_points
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.data_loading import loader_passes
from ranktrace._tracer.format.vocabulary import Kind, Role


def _events_of(kind: Kind, lack: str) -> Need:
    return lambda run: None if any(rank.of_kind(kind) for rank in run.ranks.values()) else lack


backward = _events_of(Kind.BACKWARD, "no backward pass ran")
clipping = _events_of(Kind.CLIP, "no gradient was clipped by torch")
collectives = _events_of(Kind.COLLECTIVE, "no collective ran")
ddp = _events_of(Kind.DDP_WRAP, "no model is wrapped in DistributedDataParallel")
forward = _events_of(Kind.FORWARD, "no module was called outside compiled code")
graph = _events_of(Kind.GRAPH, "no autograd graph of the first steps was recorded")
load = _events_of(Kind.LOAD_STATE, "no state was loaded")
loader = _events_of(Kind.BATCH, "no DataLoader was used")
optimizer = _events_of(Kind.OPTIMIZER_STEP, "no optimizer was stepped")
scaler = _events_of(Kind.SCALE_LOSS, "no GradScaler was used")
scheduler = _events_of(Kind.SCHEDULER_STEP, "no torch scheduler was stepped")
submodules = _events_of(Kind.MODULE, "submodules were not recorded (add --level module)")

ONE_RANK = "the trace has one rank"


def two_ranks(run: Run) -> str | None:
    return None if len(run.ranks) > 1 else ONE_RANK


def two_replicas(run: Run) -> str | None:
    return two_ranks(run) or (None if sync_points(run) else "no parameter has two known replicas")


def data_parallelism(run: Run) -> str | None:
    return two_ranks(run) or (None if data_parallel_groups(run) else "no ranks average gradients")


def shards(run: Run) -> str | None:
    ranks = run.ranks.values()
    return two_ranks(run) if any(map(_has_shards, ranks)) else "no gradient is a declared shard"


@rank_summary
def _has_shards(rank: Rank) -> bool:
    backwards = rank.of_kind(Kind.BACKWARD)[:8]
    digests = (digest for each in backwards for digest in each.digests(Role.GRADIENT))
    return any(digest.contents.has_shards for digest in digests)


# The rest is for `silence_needs`: the calls were made, but were their values read?


def _readings_of(lack: str, *roles: Role) -> Need:
    def need(run: Run) -> str | None:
        for rank in run.ranks.values():
            if not _roles_read(rank).isdisjoint(roles):
                return None
        return lack

    return need


batch_values = _readings_of("no batch was read", Role.BATCH, Role.PLAIN_BATCH)
collective_values = _readings_of("no collective's result was read", Role.RECEIVED)
generator_states = _readings_of("no generator's state was read", Role.RNG_BEFORE)
gradient_values = _readings_of("no gradient was read", Role.GRADIENT, Role.APPLIED_GRADIENT)
input_values = _readings_of("no input of a model was read", Role.INPUT, Role.PLAIN_INPUT)
loaded_values = _readings_of("no loaded weight was read", Role.LOADED)
loss_values = _readings_of("no loss was read", Role.LOSS)
scale_values = _readings_of("no loss scale was read", Role.LOSS_SCALE)
update_values = _readings_of("no updated weight was read", Role.UPDATED_WEIGHT)


@rank_summary
def _roles_read(rank: Rank) -> frozenset[str]:
    """A pause, `--max-size` and tensors that have no readable memory all leave none."""
    roles: set[str] = set()
    for event in rank.events:
        for reading in event.readings:
            if reading.role not in roles and reading.digest.marks:
                roles.add(reading.role)
    return frozenset(roles)


def _all_of(role: Role, lack: str) -> Need:
    def need(run: Run) -> str | None:
        for rank in run.ranks.values():
            if any(gap.details.get("unread") == role for gap in rank.of_kind(Kind.GAP)):
                return lack
        return None

    return need


whole_batches = _all_of(Role.BATCH, "a part of the batches cannot be read")
whole_inputs = _all_of(Role.INPUT, "a part of the model's inputs cannot be read")


def _outcome_of_training_batches(key: str, lack: str) -> Need:
    def need(run: Run) -> str | None:
        for rank in run.ranks.values():
            if key in _known_of_training_batches(rank):
                return None
        return lack

    return need


batch_sizes = _outcome_of_training_batches("samples", "no loader's batch size is known")
sampler_indices = _outcome_of_training_batches("indices", "no sampler's indices are known")


@rank_summary
def _known_of_training_batches(rank: Rank) -> frozenset[str]:
    keys: set[str] = set()
    for loader_pass in loader_passes(rank):
        if loader_pass.is_training:
            keys.update(loader_pass.batches[0].event.outcome)
    return frozenset(keys)


def training_loader(run: Run) -> str | None:
    if any(map(_known_of_training_batches, run.ranks.values())):
        return None
    return "no loader was seen to feed the training"


def called_modules(run: Run) -> str | None:
    if any(map(_has_called_modules, run.ranks.values())):
        return None
    return "it is not known which submodules ran"


@rank_summary
def _has_called_modules(rank: Rank) -> bool:
    for forward in rank.of_kind(Kind.FORWARD):
        if forward.outcome.get("called") or forward.readings_of(Role.SAMPLE):
            return True
    return False


def steps(count: int) -> Need:
    def need(run: Run) -> str | None:
        return None if run.step_count >= count else f"the run has fewer than {count} steps"

    return need
