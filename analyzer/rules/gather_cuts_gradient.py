from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_and_caller
from ranktrace._analyzer.training.autograd_graphs import autograd_graphs, graphs_after
from ranktrace._tracer.format.vocabulary import Kind

_PROBABILITIES = ("Softmax", "LogSoftmax", "Sigmoid")


@rule(
    "gather-cuts-gradient",
    Category.COLLECTIVE,
    Severity.WARNING,
    needs=[needs.collectives, needs.graph],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Features that require a gradient are gathered, and then get none.

    **Why it matters.** `all_gather` returns tensors without history. A contrastive loss on them
    still falls, while part of the model's signal is gone.

    ```python
    dist.all_gather(parts, keys)
    loss = cross_entropy(queries @ torch.cat(parts).T, labels)
    ```

    **Fix.** Use `torch.distributed.nn.functional.all_gather`, or put the local tensor back into
    its place in the list.

    **Not reported.** A detached input, a gather inside an autograd Function, a local piece that is
    spliced back, and losses, logits or probabilities that are gathered for metrics.
    """
    known = autograd_graphs(rank)
    for call in filter(_gathers_features, rank.of_kind(Kind.COLLECTIVE)):
        following = graphs_after(rank, call)
        if not following or not _is_within_a_pass(rank, call, following[0].backward):
            continue
        if not any(graph.reaches(edge) for graph in known for edge in call.details["edges"]):
            yield Fault(
                step=call.step,
                ranks=[rank.number],
                message="This all_gather is given a tensor that requires a gradient, and "
                "backward sends it none.",
                sites=site_and_caller(call) + site(following[0].backward),
                remedy="Use torch.distributed.nn.functional.all_gather, or put the local "
                "tensor back into the gathered list. If it is only for metrics, detach it.",
            )
            break


def _gathers_features(call: Event) -> bool:
    details = call.details
    has_rows = sum(size > 1 for size in details.get("shape", ())) > 1
    is_feature = details.get("edges") and not details.get("producer", "").startswith(_PROBABILITIES)
    return call.subject == "all_gather" and has_rows and bool(is_feature)


def _is_within_a_pass(rank: Rank, call: Event, backward: Event) -> bool:
    """Between a training forward and its backward, and so neither logging nor validation."""
    step = rank.steps[call.step]
    last = step.last_before(call, Kind.FORWARD, Kind.BACKWARD)
    if last is None or last.inside(Kind.BACKWARD) or step.between(call, backward, Kind.BATCH):
        return False
    is_training = any(f.details["training"] for f in step.training_forwards if f.seq < call.seq)
    return last.kind == Kind.FORWARD and is_training
