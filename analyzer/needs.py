"""The evidence that rules can ask for. Each says what a run lacks, or None."""

from tracer.format.vocabulary import Kind, Role

from .rank import Rank
from .remembering import summarised
from .replicas.moments import moments
from .replicas.partners import data_parallel_groups
from .rule import Need
from .run import Run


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

_ONE_RANK = "the trace has one rank"


def two_ranks(run: Run) -> str | None:
    return None if len(run.ranks) > 1 else _ONE_RANK


def two_replicas(run: Run) -> str | None:
    return two_ranks(run) or (None if moments(run) else "no parameter has two known replicas")


def data_parallelism(run: Run) -> str | None:
    return two_ranks(run) or (None if data_parallel_groups(run) else "no ranks average gradients")


def shards(run: Run) -> str | None:
    ranks = run.ranks.values()
    return two_ranks(run) if any(map(_has_shards, ranks)) else "no gradient is a declared shard"


@summarised
def _has_shards(rank: Rank) -> bool:
    backwards = rank.of_kind(Kind.BACKWARD)[:8]
    digests = (digest for each in backwards for digest in each.digests(Role.GRADIENT))
    return any(digest.contents.has_shards for digest in digests)
