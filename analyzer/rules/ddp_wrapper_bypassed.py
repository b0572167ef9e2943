from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.backward_passes import DdpBackward
from ranktrace._analyzer.distributed.ddp.unsynchronised import UnsyncedCause, unsynced_gradients
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site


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
    for found in unsynced_gradients(run, UnsyncedCause.BYPASSED):
        yield Fault(
            step=found.step,
            ranks=found.ranks,
            tensors=found.tensors,
            message="The forward pass called the module inside DistributedDataParallel, "
            "so no gradient was averaged.",
            sites=_bypassing_call(found.culprit) + site(found.culprit.wrap, "the wrapper"),
            consequence=found.consequence,
            remedy="Call the wrapper, as in ddp(x), and not the module inside it.",
        )


def _bypassing_call(culprit: DdpBackward) -> list[Site]:
    if not culprit.forwards:
        return site(culprit.backward)
    forward = culprit.forwards[0]
    loop = {(frame.file, frame.function) for frame in culprit.backward.stack}
    depth = next((n for n, f in enumerate(forward.stack) if (f.file, f.function) in loop), 1)
    frames = forward.stack[: depth + 1]
    # Where a method of the model called a layer, the call of that method says more.
    if forward.details["module"] != culprit.wrap.details["module"]:
        frames = frames[1:] or frames
    return [Site(frame, "called from here" * bool(n)) for n, frame in enumerate(frames[:2])]
