"""Gives the script the seeds and the numerical settings of torch that it had in the recording.

It may have taken a seed from the clock, or a setting from a variable that the trace does not hold.
"""

import functools
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ranktrace._replay.mailbox import Mailbox
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.determinism import numerics
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.recorder import Recorder


def repeat_seeds(recorder: Recorder, mailbox: Mailbox) -> None:
    """Patch the seeding of the global generators, so that each call gets its recorded seed.

    This lasts only until the first batch or forward pass, while the order of the calls is certain.
    """
    call_counts: Counter[str] = Counter()  # by generator
    is_training = False

    def note_training() -> None:
        nonlocal is_training
        is_training = True

    def next_seed(generator: str, given: int) -> int:
        config = mailbox.agent_config(facts.rank_facts()["rank"])
        recorded = config.seeds.get(generator, []) if config else []
        position = call_counts[generator]
        call_counts[generator] += 1
        return recorded[position] if position < len(recorded) else given

    def patched(generator: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            is_set_up = not is_training and torch.utils.data.get_worker_info() is None
            if is_set_up and len(args) == 1 and type(args[0]) is int:
                args = (next_seed(generator, args[0]),)
            return original(*args, **kwargs)

        return seed

    def patch_module(generator: str, module: ModuleType) -> None:
        vars(module)["seed"] = patched(generator, module.seed)

    recorder.hooks.before_training.append(note_training)
    torch.manual_seed = torch.random.manual_seed = patched("torch", torch.manual_seed)
    when_imported("random", functools.partial(patch_module, "python"))
    when_imported("numpy.random", functools.partial(patch_module, "numpy"))


def repeat_settings(recorder: Recorder, by_step: dict[str, dict[str, Any]]) -> None:
    """Restore each step's settings at its first batch or forward pass, where they were read."""
    pending = dict(by_step)

    def restore() -> None:
        if recorded := pending.pop(str(recorder.step), None):
            numerics.restore(recorded)

    recorder.hooks.before_batch_or_forward.insert(0, restore)
