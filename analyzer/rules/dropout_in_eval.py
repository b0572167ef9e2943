import re
from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.data_loading import content_hashes
from ranktrace._analyzer.training.rng import generators_drawn_in
from ranktrace._tracer.format.vocabulary import Kind

_DROPOUT = re.compile("dropout|attention|lstm|gru|rnn")
_LEAST_SAMPLES = 5  # a test of whether evaluation is repeatable takes fewer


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
    evaluations = [
        f
        for f in rank.of_kind(Kind.FORWARD)
        if not f.details["training"] and not f.details["switched"]
    ]
    drawing = [f for f in evaluations[:1000] if generators_drawn_in(f) & {"torch", "cuda"}]
    for model in dict.fromkeys(forward.subject for forward in drawing):
        own = [forward for forward in drawing if forward.subject == model]
        found = [draw for forward in own for draw in forward.descendants(Kind.DRAW)]
        dropout = next((draw for draw in found if _DROPOUT.search(draw.subject)), None)
        if (dropout or not found) and not _is_monte_carlo(own):
            what = (
                f"{dropout.subject} still drops values"
                if dropout
                else "something in it draws random numbers"
            )
            yield Fault(
                step=own[0].step,
                ranks=[rank.number],
                message=f"{model or own[0].details['class']} is in eval mode, but {what}.",
                sites=site(dropout) + site(own[0], "is random"),
                remedy="Pass training=self.training to dropout, or a rate of 0 in eval mode.",
                severity=None if dropout else Severity.INFO,
            )


def _is_monte_carlo(forwards: list[Event]) -> bool:
    calls = Counter((each.step, content_hashes(each)) for each in forwards)
    return calls.most_common(1)[0][1] >= _LEAST_SAMPLES and min(calls.values()) > 1
