"""Finds data-parallel ranks that draw from random generators in the same state."""

from collections.abc import Iterator
from itertools import pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.rng import RngDraw, RngState, rng_draws, rng_state_at
from ranktrace._tracer.format.event_details import dropout_layers
from ranktrace._tracer.format.vocabulary import Kind, Role

# Seeds are set at the start, so the first steps are enough. Step 0 is left out, since it includes
# the initialisation of the model, and two more are needed to see that draws recur.
_MAX_STEPS = 8
_MIN_STEPS = 3


@rule(
    "same-noise-on-all-ranks",
    Category.DETERMINISM,
    Severity.WARNING,
    needs=[needs.data_parallelism, needs.forward],
    silence_needs=[needs.steps(_MIN_STEPS), needs.generator_states],
    explained_by=["same-data-on-all-ranks", "reseeded-every-step"],
    also_reads=[Probe.DATA],
)
def check(run: Run) -> Iterator[Fault]:
    """Ranks that average gradients over different data draw the same random numbers.

    **Why it matters.** Noise, masks and augmentations repeat across the global batch, so more
    ranks do not make it more varied.

    ```python
    torch.manual_seed(42)  # on every rank
    noise = torch.randn_like(images)
    ```

    **Fix.** Once the model is built, seed each rank differently: `torch.manual_seed(seed + rank)`.

    **Not reported.** One seed with no draws, a loader's shuffle, tensor-parallel peers, and
    TransformerEngine's attention without dropout, which advances the generator all the same. Draws
    only inside the model, as by dropout, are `info`, since the transformers Trainer seeds so. So
    are the loop's draws from Python's `random`, by which ranks agree on a task or a size. Without
    a loader the program may be slicing one global batch, so that is `info` too, unless the model
    is given an input that is the same on all ranks.
    """
    for ranks in data_parallel_groups(run):
        step_count = min(_MAX_STEPS, *(rank.step_count for rank in ranks))
        if step_count < _MIN_STEPS:
            continue
        rank = ranks[0]
        shared = _shared_generators(ranks, step_count)
        draws = [_training_draws(rank, step, shared) for step in rank.steps[1:step_count]]
        noise = [list(filter(_is_noise, of_step)) for of_step in draws]
        if draw := _recurring_draw(noise):
            # Without a loader, the ranks may be drawing one global batch in order to slice it.
            is_sure = bool(rank.of_kind(Kind.BATCH)) or _share_a_changing_input(ranks, step_count)
            yield _report(ranks, draw, "noise", None if is_sure else Severity.INFO)
        elif draw := _recurring_draw(draws):
            is_in_model = draw.inside is not None and draw.inside.kind == Kind.FORWARD
            yield _report(ranks, draw, "dropout masks" if is_in_model else "numbers", Severity.INFO)


def _report(ranks: list[Rank], draw: RngDraw, drawn: str, severity: Severity | None) -> Fault:
    generator = min(draw.generators)
    return Fault(
        step=0,
        ranks=[rank.number for rank in ranks],
        message=f"These ranks average their gradients but have the same state of "
        f"{generator}'s generator, so they draw the same {drawn}.",
        sites=_seeding_site(ranks[0], generator, before=draw.seen_at) + site(draw.seen_at),
        remedy="Once the model is built, seed each rank differently, as with seed + rank.",
        severity=severity,
    )


def _shared_generators(ranks: list[Rank], step_count: int) -> set[str]:
    """Return the generators that the first rank has in the same state as another, in each step."""
    first_rank, *others = [_states_by_step(rank, step_count) for rank in ranks]
    shared: set[str] = set()
    for other_rank in others:
        equal = set(first_rank[0])
        for states, other_states in zip(first_rank, other_rank, strict=True):
            equal &= {name for name, state in states.items() if other_states.get(name) == state}
        shared |= equal
    return shared


def _states_by_step(rank: Rank, step_count: int) -> list[RngState]:
    """Return the generators' states at the first training forward pass of steps 1 and later."""
    states = []
    for step in rank.steps[1:step_count]:
        forwards = step.training_forwards
        states.append(rng_state_at(forwards[0], Role.RNG_BEFORE) if forwards else {})
    return states


def _training_draws(rank: Rank, step: Step, generators: set[str]) -> list[RngDraw]:
    """Return a step's draws from some generators that go into a later backward pass."""
    draws = []
    for draw in rng_draws(rank, step):
        drawn_from = (draw.generators & generators) - _advanced_idly(rank, draw)
        if drawn_from and _feeds_training(step, draw.seen_at):
            draws.append(draw._replace(generators=drawn_from))
    return draws


def _advanced_idly(rank: Rank, draw: RngDraw) -> set[str]:
    """Return the generators that a model's kernels advance without using the numbers."""
    forward = draw.inside
    if forward is None or not is_kind(forward, Kind.FORWARD):
        return set()
    if dropout_layers(forward.details).in_train_mode:
        return set()
    for model in rank.of_kind(Kind.MODEL):
        if model.subject == forward.subject and model.details.get("idle_draws"):
            return {name for name in draw.generators if name.startswith("cuda")}
    return set()


def _feeds_training(step: Step, event: Event) -> bool:
    is_training_forward = is_kind(event, Kind.FORWARD) and event.details["grad"]
    if not is_training_forward and event.kind != Kind.BATCH:
        return False
    return any(backward.seq > event.seq for backward in step.of_kind(Kind.BACKWARD))


def _is_noise(draw: RngDraw) -> bool:
    """Return whether a draw is an augmentation, or the loop's own from torch or NumPy."""
    if draw.inside:
        return draw.inside.kind == Kind.BATCH
    return draw.generators != {"python"}


def _recurring_draw(draws_by_step: list[list[RngDraw]]) -> RngDraw | None:
    """Return the first draw, if most steps have one."""
    firsts = [draws[0] for draws in draws_by_step if draws]
    return firsts[0] if 2 * len(firsts) > len(draws_by_step) else None


def _share_a_changing_input(ranks: list[Rank], step_count: int) -> bool:
    """Return whether each step gives all ranks a new equal input, such as diffusion time steps."""
    common_by_step = []
    for number in range(step_count):
        inputs = [_input_hashes(rank.steps[number]) for rank in ranks]
        common_by_step.append(set.intersection(*inputs))
    return all(now - before for before, now in pairwise(common_by_step))


def _input_hashes(step: Step) -> set[int]:
    hashes: set[int] = set()
    for forward in step.training_forwards:
        hashes.update(forward.column(Role.INPUT, "hash").values())
    return hashes


def _seeding_site(rank: Rank, generator: str, before: Event) -> list[Site]:
    """Return the line that last seeded a generator before an event."""
    # torch.manual_seed also seeds the generators of the devices.
    subjects = (generator,) if generator in ("python", "numpy") else (generator, "torch")
    for call in reversed(rank.of_kind(Kind.SEED)):
        if call.seq < before.seq and call.subject in subjects and call.details["seed"] is not None:
            return site(call, "the same on every rank")
    return []
