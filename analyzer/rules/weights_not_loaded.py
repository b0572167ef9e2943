import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site_and_caller
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import next_effect, source_of, state_loads
from ranktrace._analyzer.training.update_effects import optimizer_declaration
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

_MOST_LISTED, _MOST_COMPARED = 2000, 200  # names: by the recorder, and here


class _Loss(NamedTuple):
    tensors: list[str]
    message: str
    severity: Severity | None = None


@rule("weights-not-loaded", Category.CHECKPOINT, Severity.WARNING, needs=[needs.load])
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
    for load in state_loads(rank, "module"):
        if not load.details["missing"] or _is_followed_up(rank, load):
            continue
        if loss := _nothing_matches(load) or _renamed(load) or _trained(rank, load):
            yield Fault(
                step=load.step,
                ranks=[rank.number],
                tensors=loss.tensors,
                message=loss.message,
                sites=site_and_caller(load),
                remedy="Save all that is trained, give the keys the names that this module "
                "has, and check the missing_keys that the call returns.",
                severity=loss.severity,
            )
            break


def _is_followed_up(rank: Rank, load: Event) -> bool:
    number = load.details.get("number")
    later = state_loads(rank, "module", load.seq, rank.steps[load.step].events[-1].seq + 1)
    return any(number in each.details.get("follows", [number]) for each in later)


def _nothing_matches(load: Event) -> _Loss | None:
    missing, unexpected, given = (load.details[name] for name in ("missing", "unexpected", "given"))
    if not given:
        return _Loss(missing, "The state that is given is empty. Nothing was loaded.")
    if len(unexpected) < min(given, _MOST_LISTED):
        return None
    message = (
        f"None of the {given} keys matches: the file has {unexpected[0]} and the module "
        f"{missing[0]}. Nothing was loaded."
    )
    return _Loss(missing, message, Severity.ERROR)


def _renamed(load: Event) -> _Loss | None:
    missing, unexpected = (
        load.details[name][:_MOST_COMPARED] for name in ("missing", "unexpected")
    )
    names = [n for n in missing if any(_differ_by_prefix(n, other) for other in unexpected)]
    if names := names or _same_shapes_in_the_body(load):
        message = f"{some_of(names)} not loaded, because the file has the same under another name."
        is_all = names == load.details["missing"]
        return _Loss(names, message, Severity.ERROR if is_all else None)
    return None


def _differ_by_prefix(name: str, other: str) -> bool:
    """`head.weight` and `weight` do not count, since any layer has that name."""
    bare = (re.sub(r"\b(module|_orig_mod|model)\.", "", each) for each in (name, other))
    short, long = sorted(bare, key=len)
    return short == long or ("." in short and long.endswith(f".{short}"))


def _same_shapes_in_the_body(load: Event) -> list[str]:
    """Missing parameters that fit all the file's spare tensors, unless they are only a new head."""
    own, missing = _by_name(load, Role.LOADED), set(load.details["missing"])
    shapes = load.details.get("unexpected_shapes", ())
    spare = [
        (name.rpartition(".")[2], shape)
        for name, shape in zip(load.details["unexpected"], shapes, strict=False)
        if not name.endswith(("running_mean", "running_var", "num_batches_tracked"))
    ]
    fitting = []
    for name, tensor in own.items():
        if name in missing and (kind := (name.rpartition(".")[2], tensor.layout["shape"])) in spare:
            spare.remove(kind)
            fitting.append(name)
    return fitting if not spare and set(fitting) - _head(own, missing) else []


def _trained(rank: Rank, load: Event) -> _Loss | None:
    if names := _left_out_of_a_resume(rank, load) or _left_out_of_own_save(rank, load):
        them = "it" if len(names) == 1 else "them"
        return _Loss(names, f"{some_of(names)} had been trained, but the saved state lacks {them}.")
    return None


def _left_out_of_a_resume(rank: Rank, load: Event) -> list[str]:
    """Missing parameters whose optimizer state is restored."""
    effect = next_effect(rank, load)
    optimizer = optimizer_declaration(rank, effect.update) if effect else None
    if not optimizer or optimizer.seq < load.seq or load.details.get("follows"):  # as shards do
        return []
    held = [name for group in optimizer.details["parameters"] for _, name in group]
    is_restored = optimizer.details["states"] >= len(held) and state_loads(
        rank, "optimizer", rank.steps[load.step].events[0].seq - 1, optimizer.seq
    )
    missing = set(load.details["missing"])
    return [name for name in held if name in missing] if is_restored else []


def _left_out_of_own_save(rank: Rank, load: Event) -> list[str]:
    """Missing tensors that this run trained. A head may be left out if it is trained anew."""
    if (source := source_of(rank, load)) is None:
        return []
    saved = _by_name(source.update.outermost_step, Role.UPDATED_WEIGHT, Role.UPDATED_BUFFER)
    own, missing = _by_name(load, Role.LOADED), set(load.details["missing"])
    trained = set(names_of(source.with_nonzero_gradient))
    if use := _use_without_training(rank, load):
        own |= _by_name(use, Role.BUFFER)
        trained |= {name for name in missing if name.endswith(("running_mean", "running_var"))}
    lost = [
        name
        for name, tensor in own.items()
        if name in missing
        and name in trained
        and name in saved
        and tensor.layout == saved[name].layout
        and not tensor.same_as(saved[name])
    ]
    return lost if use or set(lost) - _head(own, missing) else []


def _use_without_training(rank: Rank, load: Event) -> Event | None:
    """The next call of the whole loaded model, if no update follows."""
    if next_effect(rank, load):
        return None
    loaded = set(load.column(Role.LOADED, "hash").values())
    for forward in rank.steps[load.step].of_kind(Kind.FORWARD):
        is_whole = forward.seq > load.seq and not forward.details["module"]
        if is_whole and set(forward.column(Role.WEIGHT, "hash").values()) == loaded:
            return forward
    return None


def _head(own: dict[str, RecordedTensor], missing: set[str]) -> set[str]:
    """The missing parameters that no loaded one follows."""
    return set(takewhile(missing.__contains__, reversed(own)))


def _by_name(event: Event, *roles: Role) -> dict[str, RecordedTensor]:
    return {name: tensor for role in roles for (_, name), tensor in event.tensors(role).items()}
