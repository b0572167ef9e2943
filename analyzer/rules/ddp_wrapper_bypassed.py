"""Finds gradients that DDP never averaged because the program called the inner module."""

from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.backward_passes import DdpBackward
from ranktrace._analyzer.distributed.ddp.unsynchronised import UnsyncedCause, unsynced_gradients
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, call_chain, site
from ranktrace._tracer.format.locations import Location


@rule("ddp-wrapper-bypassed", Category.SYNC, Severity.ERROR, needs=[needs.ddp, needs.two_replicas])
def check(run: Run) -> Iterator[Fault]:
    """The forward pass calls the module inside DistributedDataParallel, not the wrapper.

    **Why it matters.** DDP prepares its all-reduce in the wrapper's `forward`. Without that call
    no gradient is averaged. Each rank trains a model of its own on its share of the data, the
    loss falls as usual, and it jumps when the job resumes from rank 0's checkpoint.

    ```python
    loss = ddp.module(x)  # or model(x), or ddp.module.training_step(x)
    ```

    **Fix.** Call `ddp(x)`. Reach other methods of the model through its `forward`.

    **Not reported.** Evaluation through the inner module, and gradients that the program
    averages itself.
    """
    for unsynced in unsynced_gradients(run, UnsyncedCause.BYPASSED):
        yield Fault(
            step=unsynced.step,
            ranks=unsynced.ranks,
            tensors=unsynced.tensors,
            message="The forward pass called the module inside DistributedDataParallel, "
            "so no gradient was averaged.",
            sites=_bypassing_call(unsynced.culprit) + site(unsynced.culprit.wrap, "the wrapper"),
            consequence=unsynced.consequence,
            remedy="Call the wrapper, as in ddp(x), and not the module inside it.",
        )


def _bypassing_call(culprit: DdpBackward) -> list[Site]:
    """Return the line that calls the inner module, and its caller if that is not yet the loop."""
    if not culprit.forwards:
        return site(culprit.backward)
    forward = culprit.forwards[0]
    frames = _frames_up_to_the_loop(forward, culprit.backward)
    # Where a method of the model called a layer, the call of that method says more.
    if forward.details["module"] != culprit.wrap.details["module"] and len(frames) > 1:
        frames = frames[1:]
    return call_chain(frames[:2])


def _frames_up_to_the_loop(forward: Event, backward: Event) -> Sequence[Location]:
    """Cut a forward pass's stack after the first function that also leads to the backward pass."""
    loop_functions = {(frame.file, frame.function) for frame in backward.stack}
    for depth, frame in enumerate(forward.stack):
        if (frame.file, frame.function) in loop_functions:
            return forward.stack[: depth + 1]
    return forward.stack[:2]
