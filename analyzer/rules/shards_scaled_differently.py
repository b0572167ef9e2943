import math
from collections import defaultdict
from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import names_of
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..rule import rule
from ..run import Run
from ..sketches import fit, sketch_of

_PURE_SCALING, _NOTABLE = 0.02, 1.02


@rule(
    "shards-scaled-differently",
    Category.UPDATE,
    Severity.ERROR,
    needs=[needs.shards, needs.optimizer],
    explained_by=["update-skipped-on-some-ranks"],
)
def check(run: Run) -> Iterator[Fault]:
    """Between backward and the update, the shards of one gradient are scaled by different factors.

    **Why it matters.** That turns the gradient. Clipping each shard by its own rank's norm also
    leaves the true norm above the limit.

    ```python
    torch.nn.utils.clip_grad_norm_(fsdp_model.parameters(), 1.0)  # FSDP1 has its own method
    ```

    **Fix.** Compute the norm over all shards: with FSDP1 by `model.clip_grad_norm_`, with DTensors
    by torch's function, and by hand with an all-reduce.

    **Not reported.** A factor that all shards share, and factors that differ by parameter.
    """
    for number in range(run.step_count):
        factors: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        for rank in run.ranks.values():
            for key, factor in _factors(rank, number):
                factors[key][rank.number] = factor
        split = {
            key: each
            for key, each in factors.items()
            if max(each.values()) > _NOTABLE * min(each.values())
        }
        if split:
            by_rank = next(iter(split.values()))
            low, high = min(by_rank, key=by_rank.__getitem__), max(by_rank, key=by_rank.__getitem__)
            step = run.ranks[low].steps[number]
            update = step.updates[0].call
            yield Fault(
                step=number,
                ranks=sorted({rank for each in split.values() for rank in each}),
                tensors=names_of(split),
                message=f"Before this update, the gradient of {names_of(split)[0]} was scaled by "
                f"{by_rank[low]:.3g} on rank {low} and by {by_rank[high]:.3g} on rank {high}.",
                sites=site(step.last_before(update, Kind.CLIP), "sees one shard") + site(update),
                remedy="Clip by the norm over all shards, which needs an all-reduce.",
            )
            return


def _factors(rank: Rank, number: int) -> Iterator[tuple[tuple[str, str], float]]:
    step = rank.steps[min(number, rank.step_count)]
    for real in (
        real for update in step.updates if step.number == number for real in update.real_steps
    ):
        backward = step.last_before(real, Kind.BACKWARD)
        if backward is None or backward.rollups(Role.GRADIENT) == real.rollups(
            Role.APPLIED_GRADIENT
        ):
            continue
        before = backward.tensors(Role.GRADIENT)
        for key, after in real.tensors(Role.APPLIED_GRADIENT).items():
            is_shard = "whole_shape" in after.layout and math.prod(after.layout["shape"]) > 8
            if (
                is_shard
                and key in before
                and before[key].layout == after.layout
                and after.is_finite
            ):
                found = fit(sketch_of([after]), sketch_of([before[key]]))
                # Clipping by value changes a few elements, and is no scaling.
                peak = float(after.fingerprint["max_abs"]) / max(
                    float(before[key].fingerprint["max_abs"]), 1e-300
                )
                if (
                    found
                    and found.residual < _PURE_SCALING
                    and math.isclose(peak, found.factor, rel_tol=0.01)
                ):
                    yield (rank.shared_name(key[0]), key[1]), found.factor
