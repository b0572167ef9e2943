from collections import Counter, defaultdict
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site_and_caller
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.data_loading import LoadedBatch, LoaderPass, loader_passes
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._tracer.format.vocabulary import Kind, Role

_LEAST_SAMPLES = 3  # of one input, for Monte Carlo dropout


@rule(
    "evaluation-in-train-mode",
    Category.MODE,
    Severity.WARNING,
    needs=[needs.forward, needs.optimizer],
    silence_needs=[needs.update_values, needs.input_values, needs.whole_inputs],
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
    with_nonzero_gradient = {
        (rank.steps[each.update.step].segment, each.with_nonzero_gradient)
        for each in update_effects(rank)
    }
    by_segment: dict[int, set[str]] = defaultdict(set)
    for segment, keys in with_nonzero_gradient:
        by_segment[segment].update(owner for owner, _ in keys)
    trained = set().union(*by_segment.values())
    alone = {owner for owners in by_segment.values() if len(owners) == 1 for owner in owners}
    found = [*_on_loaders(rank, trained), *_on_fixed_inputs(rank, alone)]
    if first := min(found, key=lambda forward: forward.seq, default=None):
        yield Fault(
            step=first.step,
            ranks=[rank.number],
            message=f"{first.subject} is evaluated in train mode, so {_harm(first)}.",
            sites=site_and_caller(first),
            remedy="Call eval() on it first, and train() afterwards.",
        )


def _on_loaders(rank: Rank, trained: set[str]) -> Iterator[Event]:
    training = {p.start.subject: p for p in loader_passes(rank) if p.is_training}
    samples = list(training.values())[:4]
    judged: set[tuple[int, str]] = set()
    starts = {(p.start.subject, p.start.step) for p in loader_passes(rank)}
    for loader_pass in loader_passes(rank):
        label, step = loader_pass.start.subject, loader_pass.start.step
        forwards = [f for b in loader_pass.batches for f in b.forwards if f.subject in trained]
        if label in training or not forwards or not _is_in_train_mode(first := forwards[0]):
            continue
        # With gradients on, a loader that is run through in every step may be part of the loss.
        if first.details["grad"] and (step == 0 or (label, step - 1) in starts):
            continue
        if (step, label) not in judged and not (
            any(_has_same_data(loader_pass, each, step == rank.step_count) for each in samples)
            or _is_monte_carlo(rank, first)
            or _is_recalibration(rank, first)
        ):
            yield first
            return
        judged.add((step, label))


def _on_fixed_inputs(rank: Rank, trained: set[str]) -> Iterator[Event]:
    """Rollouts and targets get new inputs in each step.

    `trained` are the only models of their segments, since a GAN samples from a fixed input.
    """
    if not trained:
        return
    from_loaders = {f for p in loader_passes(rank) for b in p.batches for f in _fed_by(b)}
    learned_from: set[int] = set()
    unlearned: dict[int, list[Event]] = defaultdict(list)
    for forward in rank.of_kind(Kind.FORWARD):
        if forward.subject in trained and forward.details["grad"]:
            learned_from.update(_data_of(forward))
        elif forward.subject in trained and _is_in_train_mode(forward):
            unlearned[forward.step].append(forward)
    seen: dict[tuple[str | int, ...], Event] = {}
    for forwards in unlearned.values():
        inputs = tuple(each for forward in forwards for each in _data_of(forward))
        if inputs and learned_from.isdisjoint(inputs) and from_loaders.isdisjoint(forwards):
            first = seen.setdefault((forwards[0].subject, *inputs), forwards[0])
            is_again = first is not forwards[0] and first.step > 0 and _has_rows(first)
            if is_again and not _is_monte_carlo(rank, first) and not _is_recalibration(rank, first):
                yield first
                return


def _data_of(forward: Event) -> tuple[int, ...]:
    """Beside tensors, plain values are usually flags, which training and evaluation share."""
    if forward.outcome.get("unread"):
        return ()
    return forward.rollups(Role.INPUT) or forward.rollups(Role.PLAIN_INPUT)


def _fed_by(batch: LoadedBatch) -> list[Event]:
    """After a pass, forwards on other data are still listed under its last batch."""
    return [] if batch.is_trained_on else batch.forwards[:1]


def _has_rows(forward: Event) -> bool:
    """Unlike the first observation of an episode."""
    shapes = [tensor.layout["shape"] for tensor in forward.tensors(Role.INPUT).values()]
    if not shapes:  # it is given strings, and its output has a row for each
        shapes = [tensor.layout["shape"] for tensor in forward.tensors(Role.OUTPUT).values()]
    return any(len(shape) > 1 and shape[0] > 1 for shape in shapes)


def _is_in_train_mode(forward: Event) -> bool:
    """Dropout alone in train mode, under a root in eval, is Monte Carlo dropout."""
    details = forward.details
    return bool(details["training"] and (details["dropout"][0] or details["norm"][0]))


def _has_same_data(one: LoaderPass, other: LoaderPass, is_over: bool) -> bool:
    a, b = one.start.details, other.start.details
    numbers = {a.get("dataset_number"), b.get("dataset_number")}
    # Another object of the same size is usually held out. At the end it may be for recalibration.
    if None not in numbers and (len(numbers) == 1 or not is_over):
        return len(numbers) == 1
    return a["length"] is not None and (a["dataset"], a["length"]) == (b["dataset"], b["length"])


def _calls_from(rank: Rank, first: Event) -> list[Event]:
    forwards = rank.steps[first.step].of_kind(Kind.FORWARD)
    return [each for each in forwards if each.subject == first.subject and each.seq >= first.seq]


def _is_monte_carlo(rank: Rank, first: Event) -> bool:
    calls = Counter(_data_of(each) for each in _calls_from(rank, first))
    return not first.details["norm"][0] and calls[_data_of(first)] >= _LEAST_SAMPLES


def _is_recalibration(rank: Rank, first: Event) -> bool:
    """The statistics were reset, are plain averages, or are used before training goes on."""
    norms = first.column(Role.BUFFER, "norm")
    means = [norm for (_, name), norm in norms.items() if name.endswith("running_mean")]
    is_reset = first.step > 0 and bool(means) and not any(means)
    is_used = any(not each.details["training"] for each in _calls_from(rank, first))
    return bool(
        first.details["norm"][0] and (is_reset or first.details.get("averaging") or is_used)
    )


def _harm(forward: Event) -> str:
    has_statistics = forward.details["norm"][0]
    return "this data goes into its statistics" if has_statistics else "its dropout is on"
