"""Steps of learning-rate schedulers, with the rate that each leaves behind."""

import functools
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ..format.vocabulary import Kind
from ..runtime.patching import Observation, intercept_subclasses, remember_origin
from ..runtime.recorder import Recorder
from ..runtime.updates import plain
from ..torch_private import MILESTONES, SCHEDULER_PARTS


def install(recorder: Recorder) -> None:
    step, origin = (functools.partial(probe, recorder) for probe in (_step, remember_origin))
    intercept_subclasses(recorder, LRScheduler, {"step": step, "__init__": origin})


def _step(recorder: Recorder, scheduler: Any, /, *args: Any, **kwargs: Any) -> Observation:
    # The constructor steps once, and composite schedulers step their children.
    if _position(scheduler) == -1 or recorder.enclosing(Kind.SCHEDULER_STEP):
        return
    label = recorder.labels.of(scheduler)
    if recorder.is_first_mention((Kind.SCHEDULER, label)):
        parts = [scheduler, *vars(scheduler).get(SCHEDULER_PARTS, ())]
        facts = {
            "classes": [type(part).__name__ for part in parts],
            "position": _position(scheduler),
        }
        recorder.event(Kind.SCHEDULER, label, facts, stack=recorder.origins.get(scheduler))
    details = {
        "optimizer": recorder.labels.of(scheduler.optimizer),
        "has_argument": any(value is not None for value in (*args, *kwargs.values())),
        "horizon": _horizon(scheduler),
    }
    with recorder.span(Kind.SCHEDULER_STEP, label, details) as span:
        yield
        span.outcome["position"] = _position(scheduler)
        groups = getattr(scheduler.optimizer, "param_groups", ())
        span.outcome["lr"] = [plain(group.get("lr")) for group in groups]


def _position(scheduler: Any) -> float | None:
    position = getattr(scheduler, "last_epoch", None)
    return position if isinstance(position, int | float) else None


def _horizon(scheduler: Any) -> int | None:
    """The number of steps that the schedule was laid out for, where it says so."""
    parts, milestones = (vars(scheduler).get(name) for name in (SCHEDULER_PARTS, MILESTONES))
    if parts and milestones:  # SequentialLR
        last = _horizon(parts[-1])
        return None if last is None else int(milestones[-1]) + last
    stated = [getattr(scheduler, name, None) for name in ("T_max", "total_steps", "total_iters")]
    # transformers and diffusers bind theirs into a LambdaLR.
    for function in getattr(scheduler, "lr_lambdas", ()):
        stated.append(getattr(function, "keywords", {}).get("num_training_steps"))
    return next((value for value in stated if isinstance(value, int)), None)
