from collections.abc import Iterator

from tracer.format.vocabulary import Kind

from .. import needs
from ..finding import Category, Fault, Severity, Site, site
from ..graphs import graphs_after
from ..rule import rule
from ..run import Run

_PROBABILITIES = ("Softmax", "LogSoftmax", "Sigmoid")


@rule(
    "gather-cuts-gradient",
    Category.COLLECTIVE,
    Severity.WARNING,
    needs=[needs.collectives, needs.graph],
)
def check(run: Run) -> Iterator[Fault]:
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
    for rank in run.ranks.values():
        for call in rank.of_kind(Kind.COLLECTIVE):
            edges = call.details.get("edges")
            has_rows = sum(size > 1 for size in call.details.get("shape", ())) > 1
            if not edges or call.subject != "all_gather" or not has_rows:
                continue
            if call.details.get("producer", "").startswith(_PROBABILITIES):
                continue
            following = graphs_after(rank, call)
            if following and not any(graph.reaches(edge) for graph in following for edge in edges):
                yield Fault(
                    step=call.step,
                    ranks=[rank.number],
                    message="This all_gather is given a tensor that requires a gradient, and "
                    "backward sends it none.",
                    sites=[Site(frame) for frame in call.stack[:2]] + site(following[0].backward),
                    remedy="Use torch.distributed.nn.functional.all_gather, or put the local "
                    "tensor back into the gathered list. If it is only for metrics, detach it.",
                )
                break
