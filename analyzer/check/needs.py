"""The evidence that a rule can ask for, in the `needs` and `silence_needs` of `@rule`.

Each need is a function of a run. It returns None if the run has the evidence, and otherwise the
reason that is printed beside the skipped rule.
"""

from collections.abc import Callable

from ranktrace._analyzer.check.rule import Need
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.distributed.replicas.sync_points import sync_points
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.data_loading import training_passes
from ranktrace._tracer.format.vocabulary import Kind, Role

ONE_RANK = "the trace has one rank"

# A model is sharded before it trains, so its first backward passes show whether it is.
_BACKWARDS_SEARCHED_FOR_SHARDS = 8


def _on_any_rank(has_evidence: Callable[[Rank], object], reason: str) -> Need:
    def need(run: Run) -> str | None:
        if any(has_evidence(rank) for rank in run.ranks.values()):
            return None
        return reason

    return need


# For `needs`: did the program make the calls that the rule judges?


def _event(kind: Kind, reason: str) -> Need:
    return _on_any_rank(lambda rank: rank.of_kind(kind), reason)


backward = _event(Kind.BACKWARD, "no backward pass ran")
clipping = _event(Kind.CLIP, "no gradient was clipped by torch")
collectives = _event(Kind.COLLECTIVE, "no collective ran")
ddp = _event(Kind.DDP_WRAP, "no model is wrapped in DistributedDataParallel")
forward = _event(Kind.FORWARD, "no module was called outside compiled code")
graph = _event(Kind.GRAPH, "no autograd graph of the first steps was recorded")
load = _event(Kind.LOAD_STATE, "no state was loaded")
loader = _event(Kind.BATCH, "no DataLoader was used")
optimizer = _event(Kind.OPTIMIZER_STEP, "no optimizer was stepped")
samples = _event(Kind.SAMPLES, "no single samples were recorded")
saves = _event(Kind.SAVE_TENSORS, "no save of tensors was recorded during training")
scaler = _event(Kind.SCALE_LOSS, "no GradScaler was used")
scheduler = _event(Kind.SCHEDULER_STEP, "no torch scheduler was stepped")
submodules = _event(Kind.MODULE, "submodules were not recorded (add --level module)")


def training(run: Run) -> str | None:
    """Require a backward pass or an update. Gradients from `autograd.grad` show only in updates."""
    if backward(run) and optimizer(run):
        return "no backward pass ran, and no optimizer was stepped"
    return None


def two_ranks(run: Run) -> str | None:
    """Require a trace of at least two ranks."""
    return None if len(run.ranks) > 1 else ONE_RANK


def two_replicas(run: Run) -> str | None:
    """Require a parameter that at least two ranks are known to replicate."""
    if reason := two_ranks(run):
        return reason
    return None if sync_points(run) else "no parameter has two known replicas"


def data_parallelism(run: Run) -> str | None:
    """Require ranks that average their gradients."""
    if reason := two_ranks(run):
        return reason
    return None if data_parallel_groups(run) else "no ranks average gradients"


def shards(run: Run) -> str | None:
    """Require at least two ranks, and a gradient that a framework declares to be a shard."""
    if not any(_has_sharded_gradients(rank) for rank in run.ranks.values()):
        return "no gradient is a declared shard"
    return two_ranks(run)


@rank_summary
def _has_sharded_gradients(rank: Rank) -> bool:
    for call in rank.of_kind(Kind.BACKWARD)[:_BACKWARDS_SEARCHED_FOR_SHARDS]:
        if any(digest.contents.has_shards for digest in call.digests(Role.GRADIENT)):
            return True
    return False


# For `silence_needs`: the calls were made, but were their values read, and for long enough?


def steps(count: int) -> Need:
    """Return a need for a run of at least `count` steps."""

    def need(run: Run) -> str | None:
        return None if run.step_count >= count else f"the run has fewer than {count} steps"

    return need


@rank_summary
def _roles_read(rank: Rank) -> frozenset[str]:
    """Return the roles in which any tensor was read.

    A pause, `--max-size` and tensors without readable memory all leave a reading without values.
    """
    roles: set[str] = set()
    for event in rank.events:
        for reading in event.readings:
            if reading.role not in roles and reading.digest.tensor_count:
                roles.add(reading.role)
    return frozenset(roles)


@rank_summary
def _roles_hidden_by_graphs(rank: Rank) -> frozenset[str]:
    roles: set[str] = set()
    for replay in rank.of_kind(Kind.GRAPH_REPLAY):
        roles.update(replay.outcome.get("unread", ()))
    if Role.APPLIED_GRADIENT in roles:  # new weights are judged by the gradients that made them
        roles.add(Role.UPDATED_WEIGHT)
    return frozenset(roles)


def _values(reason: str, *roles: Role) -> Need:
    """The eager steps before a CUDA graph's capture do not make up for what its replays lack."""
    were_read = _on_any_rank(lambda rank: _roles_read(rank).intersection(roles), reason)

    def need(run: Run) -> str | None:
        for rank in run.ranks.values():
            if not _roles_hidden_by_graphs(rank).isdisjoint(roles):
                return "the values that it needs cannot be read inside a CUDA graph"
        return were_read(run)

    return need


batch_values = _values("no batch was read", Role.BATCH, Role.PLAIN_BATCH)
collective_values = _values("no collective's result was read", Role.RECEIVED)
generator_states = _values("no generator's state was read", Role.RNG_BEFORE)
gradient_values = _values("no gradient was read", Role.GRADIENT, Role.APPLIED_GRADIENT)
input_values = _values("no input of a model was read", Role.INPUT, Role.PLAIN_INPUT)
loaded_values = _values("no loaded weight was read", Role.LOADED)
loss_values = _values("no loss was read", Role.LOSS)
sample_hashes = _values("no single samples were read", Role.SAMPLE_HASH)
scale_values = _values("no loss scale was read", Role.LOSS_SCALE)
update_values = _values("no updated weight was read", Role.UPDATED_WEIGHT)


def loss_or_update_values(run: Run) -> str | None:
    """Require the losses, or in a run without a backward pass, which has none, the new weights."""
    return update_values(run) if backward(run) else loss_values(run)


def _no_unread_part(role: Role, reason: str) -> Need:
    def need(run: Run) -> str | None:
        for rank in run.ranks.values():
            if any(gap.details.get("unread") == role for gap in rank.of_kind(Kind.GAP)):
                return reason
        return None

    return need


whole_batches = _no_unread_part(Role.BATCH, "a part of the batches cannot be read")
whole_inputs = _no_unread_part(Role.INPUT, "a part of the model's inputs cannot be read")


def all_transfers(run: Run) -> str | None:
    """Require that no library moved tensors between ranks without torch.distributed."""
    for rank in run.ranks.values():
        for gap in rank.of_kind(Kind.GAP):
            if gap.details.get("unread") == Kind.COLLECTIVE:
                return gap.details["cause"]
    return None


@rank_summary
def _training_batch_facts(rank: Rank) -> frozenset[str]:
    """Return the names of what is known about training batches, such as their `indices`."""
    names: set[str] = set()
    for loader_pass in training_passes(rank):
        names.update(loader_pass.batches[0].event.outcome)
    return frozenset(names)


def _batch_fact(name: str, reason: str) -> Need:
    return _on_any_rank(lambda rank: name in _training_batch_facts(rank), reason)


batch_sizes = _batch_fact("samples", "no loader's batch size is known")
sampler_indices = _batch_fact("indices", "no sampler's indices are known")
training_loader = _on_any_rank(_training_batch_facts, "no loader was seen to feed the training")


@rank_summary
def _knows_called_modules(rank: Rank) -> bool:
    for call in rank.of_kind(Kind.FORWARD):
        if call.outcome.get("called") or call.readings_of(Role.SAMPLE):
            return True
    return False


def _has_watched_model(rank: Rank) -> bool:
    return any(model.details.get("watched") for model in rank.of_kind(Kind.MODEL))


watched_models = _on_any_rank(_has_watched_model, "no writes to a model's tensors were recorded")
called_modules = _on_any_rank(_knows_called_modules, "it is not known which submodules ran")
