"""Finds a load whose missing keys are no new head: all keys, renamed ones, or trained ones."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site_and_caller
from ranktrace._analyzer.training.checkpoints import WeightLoad, state_loads, weight_loads
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Role

# The recorder lists at most this many missing and unexpected keys.
_MAX_KEYS_RECORDED = 2000
# Each missing key is compared with each unexpected one, so only the first of them are.
_MAX_KEYS_COMPARED = 200
# The parts of a name that DDP, `torch.compile` and wrapper modules add.
_WRAPPER_PREFIX = re.compile(r"\b(module|_orig_mod|model)\.")
_RUNNING_STATISTICS = ("running_mean", "running_var")


class _NotLoaded(NamedTuple):
    tensors: list[str]
    message: str
    severity: Severity | None = None


@rule(
    "weights-not-loaded",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load],
    explained_by=["trained-weights-not-saved"],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A load with `strict=False` matches no key, or leaves out renamed or trained weights.

    **Why it matters.** Training starts from random weights and looks like a slow fine-tuning. The
    usual cause is a prefix such as `module.` or `_orig_mod.`.

    ```python
    wrapper.load_state_dict(state_of_the_inner_model, strict=False)
    ```

    **Fix.** Rename the keys, and look at the `missing_keys` that the call returns.

    **Not reported.** A new head, a file that holds all that was trained, such as adapters, and a
    first try that another load into the same model follows.
    """
    for load in weight_loads(rank):
        if not load.missing or load.is_followed_up:
            continue
        if found := _nothing_matches(load) or _renamed(load) or _trained_but_missing(load):
            yield Fault(
                step=load.event.step,
                ranks=[rank.number],
                tensors=found.tensors,
                message=found.message,
                sites=site_and_caller(load.event),
                remedy="Save all that is trained, give the keys the names that this module "
                "has, and check the missing_keys that the call returns.",
                severity=found.severity,
            )
            return


def _nothing_matches(load: WeightLoad) -> _NotLoaded | None:
    if not load.given_count:
        return _NotLoaded(load.missing, "The state that is given is empty. Nothing was loaded.")
    if len(load.unexpected) < min(load.given_count, _MAX_KEYS_RECORDED):
        return None
    message = (
        f"None of the {load.given_count} keys matches: the file has {load.unexpected[0]} and the "
        f"module {load.missing[0]}. Nothing was loaded."
    )
    return _NotLoaded(load.missing, message, Severity.ERROR)


def _renamed(load: WeightLoad) -> _NotLoaded | None:
    names = _renamed_by_prefix(load) or _renamed_by_shape(load)
    if not names:
        return None
    message = f"{some_of(names)} not loaded, because the file has the same under another name."
    return _NotLoaded(names, message, Severity.ERROR if names == load.missing else None)


def _renamed_by_prefix(load: WeightLoad) -> list[str]:
    missing = load.missing[:_MAX_KEYS_COMPARED]
    unexpected = load.unexpected[:_MAX_KEYS_COMPARED]
    return [name for name in missing if any(_differ_by_prefix(name, key) for key in unexpected)]


def _differ_by_prefix(name: str, other: str) -> bool:
    short, long = sorted([_WRAPPER_PREFIX.sub("", name), _WRAPPER_PREFIX.sub("", other)], key=len)
    # `head.weight` and `weight` do not count, since any layer has that name.
    return short == long or ("." in short and long.endswith(f".{short}"))


def _renamed_by_shape(load: WeightLoad) -> list[str]:
    """Return missing parameters that fit all the file's spare tensors, unless they are a head."""
    spare = []
    for name, shape in load.unexpected_shapes.items():
        if not name.endswith((*_RUNNING_STATISTICS, "num_batches_tracked")):
            spare.append((_last_part(name), shape))
    parameters = _tensors_by_name(load.event, Role.LOADED)
    missing = set(load.missing)
    fitting = []
    for name, tensor in parameters.items():
        description = (_last_part(name), tensor.layout["shape"])
        if name in missing and description in spare:
            spare.remove(description)
            fitting.append(name)
    if spare or set(fitting) <= _missing_head(parameters, missing):
        return []
    return fitting


def _trained_but_missing(load: WeightLoad) -> _NotLoaded | None:
    names = _missing_from_a_resume(load) or _missing_from_own_save(load)
    if not names:
        return None
    pronoun = "it" if len(names) == 1 else "them"
    message = f"{some_of(names)} had been trained, but the saved state lacks {pronoun}."
    return _NotLoaded(names, message)


def _missing_from_a_resume(load: WeightLoad) -> list[str]:
    """Return the missing parameters whose optimizer state is restored."""
    optimizer = load.new_optimizer
    if optimizer is None or load.continues_partial_load:
        return []
    held = []
    for group in optimizer.details["parameters"]:
        held += [name for _, name in group]
    before_the_step = load.rank.steps[load.event.step].events[0].seq - 1
    is_loaded = bool(state_loads(load.rank, "optimizer", before_the_step, optimizer.seq))
    if not is_loaded or optimizer.details["states"] < len(held):
        return []
    missing = set(load.missing)
    return [name for name in held if name in missing]


def _missing_from_own_save(load: WeightLoad) -> list[str]:
    """Return the missing tensors that this run had trained before it saved the state."""
    source = load.saved_after
    if source is None:
        return []
    missing = set(load.missing)
    current = _tensors_by_name(load.event, Role.LOADED)
    trained = set(names_of(source.with_nonzero_gradient))
    use = load.use_without_training
    if use:  # running statistics matter too, since no training will renew them
        current |= _tensors_by_name(use, Role.BUFFER)
        trained |= {name for name in missing if name.endswith(_RUNNING_STATISTICS)}

    last_step = source.update.outermost_step
    at_save = _tensors_by_name(last_step, Role.UPDATED_WEIGHT)
    at_save |= _tensors_by_name(last_step, Role.UPDATED_BUFFER)
    lost = []
    for name, tensor in current.items():
        if name not in missing or name not in trained or name not in at_save:
            continue
        if tensor.layout == at_save[name].layout and not tensor.same_as(at_save[name]):
            lost.append(name)
    is_head_to_train_anew = not use and set(lost) <= _missing_head(current, missing)
    return [] if is_head_to_train_anew else lost


def _missing_head(parameters: dict[str, RecordedTensor], missing: set[str]) -> set[str]:
    """Return the missing parameters at the model's end, which no loaded one follows."""
    return set(takewhile(lambda name: name in missing, reversed(parameters)))


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _tensors_by_name(event: Event, role: Role) -> dict[str, RecordedTensor]:
    return {name: tensor for (_, name), tensor in event.tensors(role).items()}
