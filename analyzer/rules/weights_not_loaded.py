import re
from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import effects, names_of
from ..events import Event
from ..finding import Category, Fault, Severity, Site
from ..rank import Rank
from ..restores import loads
from ..rule import rule
from ..run import Run
from ..words import some_of


@rule("weights-not-loaded", Category.CHECKPOINT, Severity.WARNING, needs=[needs.load])
def check(run: Run) -> Iterator[Fault]:
    """A load with `strict=False` matches no key, or leaves out weights that had been trained.

    **Why it matters.** Training starts from random weights and looks like a slow fine-tuning. The
    usual cause is a prefix such as `module.` or `_orig_mod.`.

    ```python
    wrapper.load_state_dict(state_of_the_inner_model, strict=False)
    ```

    **Fix.** Rename the keys, and look at the `missing_keys` that the call returns.

    **Not reported.** A new head, a file of adapters alone, and a first try that a better load
    follows.
    """
    for rank in run.ranks.values():
        all_loads = loads(rank, "module")
        for load in all_loads:
            is_redone = any(each.seq > load.seq and each.step == load.step for each in all_loads)
            if not is_redone and load.details["missing"] and (found := _what_is_wrong(rank, load)):
                yield Fault(
                    step=load.step,
                    ranks=[rank.number],
                    tensors=found[1],
                    message=found[0],
                    sites=[Site(frame) for frame in load.stack[:2]],
                    remedy="Give the keys the names that this module has, and check the "
                    "missing_keys that the call returns.",
                    severity=Severity.ERROR
                    if found[1] == load.details["missing"] and load.details["unexpected"]
                    else None,
                )
                break


def _what_is_wrong(rank: Rank, load: Event) -> tuple[str, list[str]] | None:
    missing, unexpected, given = (load.details[name] for name in ("missing", "unexpected", "given"))
    if unexpected and len(unexpected) >= min(given, 2000):
        return (
            f"None of the {given} keys matches: the file has {unexpected[0]} and the module "
            f"{missing[0]}. Nothing was loaded.",
            missing,
        )
    renamed = [
        name
        for name in missing[:200]
        if any(_is_renaming(name, other) for other in unexpected[:200])
    ]
    if renamed:
        return (
            f"{some_of(renamed)} not loaded, because the file has the same under another prefix.",
            renamed,
        )
    if trained := _trained_but_left_out(rank, load):
        return (
            f"{some_of(trained)} had been trained, but the saved state lacks "
            f"{'it' if len(trained) == 1 else 'them'}.",
            trained,
        )
    return None


def _is_renaming(name: str, other: str) -> bool:
    """`head.weight` and `weight` do not count, since any layer has that name."""
    words, others = (re.sub(r"\b(module|_orig_mod|model)\.", "", each) for each in (name, other))
    return words == others or (
        min(words.count("."), others.count(".")) > 0
        and (words.endswith(f".{others}") or others.endswith(f".{words}"))
    )


def _trained_but_left_out(rank: Rank, load: Event) -> list[str]:
    """Only a resume must be whole. Without one, the program may be replacing a head."""
    missing = set(load.details["missing"])
    following = next((each for each in rank.of_kind(Kind.OPTIMIZER) if each.seq > load.seq), None)
    if following is None or not loads(rank, "optimizer", load.seq - 100, following.seq):
        return _left_out_of_own_save(rank, load)
    names = [name for group in following.details["parameters"] for _, name in group]
    return (
        [name for name in names if name in missing]
        if following.details["states"] >= len(names)
        else []
    )


def _left_out_of_own_save(rank: Rank, load: Event) -> list[str]:
    loaded = {name: tensor for (_, name), tensor in load.tensors(Role.LOADED).items()}
    saves = [
        each
        for each in rank.of_kind(Kind.TAKE_STATE) + rank.of_kind(Kind.SAVE_FILE)
        if each.seq < load.seq and each.step
    ]
    for effect in effects(rank):
        if any(save.step == effect.update.step + 1 for save in saves):
            saved = {
                name: t
                for (_, name), t in effect.update.outermost_step.tensors(
                    Role.UPDATED_WEIGHT
                ).items()
            }
            pushed = names_of(effect.pushed)
            is_source = any(name in loaded and loaded[name].same_as(saved[name]) for name in pushed)
            head = list(saved)[-1].rpartition(".")[0]
            lost = [
                n
                for n in load.details["missing"]
                if n in pushed
                and n in loaded
                and loaded[n].layout == saved[n].layout
                and not loaded[n].same_as(saved[n])
            ]
            if is_source and any(name.rpartition(".")[0] != head for name in lost):
                return lost
    return []
