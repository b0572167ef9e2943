from collections.abc import Iterator

from .. import needs
from ..effects import effects
from ..events import Event
from ..finding import Category, Fault, Severity, Site
from ..loading import LoaderPass, loader_passes
from ..rule import rule
from ..run import Run


@rule(
    "evaluation-in-train-mode",
    Category.MODE,
    Severity.WARNING,
    needs=[needs.loader, needs.optimizer],
)
def check(run: Run) -> Iterator[Fault]:
    """The trained model is evaluated on held-out data in train mode.

    **Why it matters.** Dropout makes the result worse and random, and batch normalisation folds
    the held-out data into its statistics. `no_grad()` changes neither.

    ```python
    with torch.no_grad():
        for x, y in validation_loader:
            model(x)
    ```

    **Fix.** Call `model.eval()` first, and `model.train()` afterwards.

    **Not reported.** Models without such layers, passes over the training data such as a
    recalibration, and models that are not being trained.
    """
    for rank in run.ranks.values():
        trained = {
            owner for each in {effect.pushed for effect in effects(rank)} for owner, _ in each
        }
        training = [each for each in loader_passes(rank) if each.is_training]
        labels = {each.start.subject for each in training}
        for loader_pass in loader_passes(rank):
            forwards = [
                f for batch in loader_pass.batches for f in batch.forwards if f.subject in trained
            ]
            is_held_out = loader_pass.start.subject not in labels and not _repeats(
                loader_pass, training
            )
            if (
                is_held_out
                and forwards
                and _is_in_train_mode(first := forwards[0])
                and not first.details["grad"]
            ):
                yield Fault(
                    step=first.step,
                    ranks=[rank.number],
                    message=f"{first.subject} is evaluated in train mode, so {_harm(first)}.",
                    sites=[Site(frame) for frame in first.stack[:2]],
                    remedy="Call eval() on it first, and train() afterwards.",
                )
                break


def _is_in_train_mode(forward: Event) -> bool:
    """Dropout alone in train mode, under a root in eval, is Monte Carlo dropout."""
    details = forward.details
    return bool(details["training"] and (details["dropout"][0] or details["norm"][0]))


def _repeats(loader_pass: LoaderPass, training: list[LoaderPass]) -> bool:
    """Whether it is another loader over what looks like the training set."""
    facts = [
        (each.start.details["dataset"], each.start.details["length"])
        for each in (loader_pass, *training[:4])
    ]
    return facts[0][1] is not None and facts[0] in facts[1:]


def _harm(forward: Event) -> str:
    has_statistics = forward.details["norm"][0]
    return "this data goes into its statistics" if has_statistics else "its dropout is on"
