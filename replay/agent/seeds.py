"""Gives a script the seeds that it set the first time, which it may have taken from the clock."""

import functools
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ranktrace._replay.mailbox import Mailbox
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.recorder import Recorder


def repeat_seeds(recorder: Recorder, mailbox: Mailbox) -> None:
    """Only before the first batch or forward, where the order of the calls is certain."""
    calls: Counter[str] = Counter()
    is_early = True

    def end_early() -> None:
        nonlocal is_early
        is_early = False

    def repeating(generator: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def seed(*args: Any, **kwargs: Any) -> Any:
            is_ours = is_early and torch.utils.data.get_worker_info() is None
            if is_ours and len(args) == 1 and type(args[0]) is int:
                orders = mailbox.orders(facts.rank_facts()["rank"])
                recorded = orders.seeds.get(generator, []) if orders else []
                args = tuple(recorded[calls[generator] :][:1]) or args
                calls[generator] += 1
            return plain(*args, **kwargs)

        return seed

    def patch(generator: str, module: ModuleType) -> None:
        vars(module)["seed"] = repeating(generator, module.seed)

    recorder.before_training.append(end_early)
    torch.manual_seed = torch.random.manual_seed = repeating("torch", torch.manual_seed)
    when_imported("random", functools.partial(patch, "python"))
    when_imported("numpy.random", functools.partial(patch, "numpy"))
