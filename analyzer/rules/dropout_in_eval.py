"""Finds a model that draws random numbers although all of its modules are in eval mode."""

import re
from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.data_loading import content_hashes
from ranktrace._analyzer.training.forward_passes import ForwardPass, forward_passes
from ranktrace._tracer.format.vocabulary import Kind

# The names of torch functions that drop values.
_DROPOUT_FUNCTION = re.compile("dropout|attention|lstm|gru|rnn")
# Monte Carlo dropout runs an input this often. A test of whether evaluation repeats takes fewer.
_MIN_MONTE_CARLO_SAMPLES = 5
# The fault shows in every call, so the first ones are enough. Each costs a read.
_MAX_CALLS_CHECKED = 1000


@rule("dropout-in-eval", Category.MODE, Severity.WARNING, needs=[needs.forward])
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A model whose modules are all in eval mode still applies dropout.

    **Why it matters.** Evaluation is random and worse than the model. The functional forms do not
    know the module's mode.

    ```python
    F.scaled_dot_product_attention(q, k, v, dropout_p=self.p)
    F.dropout(x, 0.1)
    ```

    **Fix.** Pass `training=self.training`, or a rate of 0 in eval mode.

    **Not reported.** Noise that is drawn outside the model, sampling as in a VAE, and Monte Carlo
    dropout, where every input is run five times or more. In a model that also has dropout layers,
    what draws is found at the second such call, so a single one is `info`.
    """
    for calls in _random_calls_by_model(rank):
        draws = _draws_in(calls)
        dropouts = [draw for draw in draws if _DROPOUT_FUNCTION.search(draw.subject)]
        samples_on_purpose = bool(draws) and not dropouts  # as a VAE does
        if not samples_on_purpose and not _is_monte_carlo(calls):
            yield _fault(rank, calls[0], dropouts[0] if dropouts else None)


def _random_calls_by_model(rank: Rank) -> list[list[ForwardPass]]:
    """Return, for each model that has some, its calls in eval mode that drew random numbers."""
    in_eval_mode = [forward for forward in forward_passes(rank) if forward.is_wholly_in_eval_mode]
    by_model: dict[str, list[ForwardPass]] = {}
    for forward in in_eval_mode[:_MAX_CALLS_CHECKED]:
        if forward.draws_with_torch:
            by_model.setdefault(forward.model, []).append(forward)
    return list(by_model.values())


def _draws_in(calls: list[ForwardPass]) -> list[Event]:
    """Return the random functions that the recorder saw inside some calls."""
    draws: list[Event] = []
    for forward in calls:
        draws += forward.event.descendants(Kind.DRAW)
    return draws


def _is_monte_carlo(calls: list[ForwardPass]) -> bool:
    """Return whether every input is run more than once in its step, and one of them many times."""
    repeats = Counter((forward.event.step, content_hashes(forward.event)) for forward in calls)
    return max(repeats.values()) >= _MIN_MONTE_CARLO_SAMPLES and min(repeats.values()) > 1


def _fault(rank: Rank, forward: ForwardPass, dropout: Event | None) -> Fault:
    cause = "something in it draws random numbers"
    if dropout:
        cause = f"{dropout.subject} still drops values"
    return Fault(
        step=forward.event.step,
        ranks=[rank.number],
        message=f"{forward.model or forward.class_name} is in eval mode, but {cause}.",
        sites=site(dropout) + site(forward.event, "is random"),
        remedy="Pass training=self.training to dropout, or a rate of 0 in eval mode.",
        severity=None if dropout else Severity.INFO,
    )
