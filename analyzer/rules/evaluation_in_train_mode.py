"""Finds an evaluation on held-out data whose dropout or normalisation is in train mode."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site_and_caller
from ranktrace._analyzer.training.evaluations import first_evaluation
from ranktrace._analyzer.training.forward_passes import ForwardPass


@rule(
    "evaluation-in-train-mode",
    Category.MODE,
    Severity.WARNING,
    needs=[needs.forward, needs.optimizer],
    silence_needs=[needs.update_values, needs.input_values, needs.whole_inputs],
    also_reads=[Probe.DATA],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The trained model is evaluated on held-out data in train mode.

    **Why it matters.** Dropout makes the result worse and random, and batch normalisation folds
    the held-out data into its statistics. `no_grad()` changes neither.

    ```python
    with torch.no_grad():
        for x, y in validation_loader:
            model(x)
    ```

    **Fix.** Call `model.eval()` first, and `model.train()` afterwards.

    **Not reported.** Models without such layers or that are not being trained, passes over the
    training data, a recalibration of the statistics, and Monte Carlo dropout. Without a loader,
    only a run's one trained model is reported, when it gets the same unseen inputs in two steps.
    """
    if forward := first_evaluation(rank, where=_behaves_as_in_training):
        harm = "its dropout is on"
        if forward.norm_layers_in_train_mode:
            harm = "this data goes into its statistics"
        yield Fault(
            step=forward.event.step,
            ranks=[rank.number],
            message=f"{forward.model} is evaluated in train mode, so {harm}.",
            sites=site_and_caller(forward.event),
            remedy="Call eval() on it first, and train() afterwards.",
        )


def _behaves_as_in_training(forward: ForwardPass) -> bool:
    # Layers in train mode under a root in eval mode are there on purpose: Monte Carlo dropout.
    return forward.in_train_mode and forward.has_layers_in_train_mode
