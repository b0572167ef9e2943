"""Allows for the names in traces of release 0.1.0, when one is compared with a newer trace.

That release named models and tensors after wrappers such as Fabric's and Opacus'. Later ones name
them after the module inside, so the calls of two such runs do not pair up.
"""

import re

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

_WRAPPER_ATTRIBUTE = re.compile(r"(?<![^.])(module|_module|_forward_module)\.")


def names_wrappers(rank: Rank) -> bool:
    """Return whether release 0.1.0 recorded a rank. Its models lack the detail `variable`."""
    models = rank.of_kind(Kind.MODEL)
    return bool(models) and "variable" not in models[0].details


def are_named_differently(ours: Rank, theirs: Rank) -> bool:
    """Return whether just one of two ranks is of release 0.1.0, and their names do differ."""
    if names_wrappers(ours) == names_wrappers(theirs):
        return False
    return _names_in_first_step(ours) != _names_in_first_step(theirs)


def without_wrappers(name: str) -> str:
    """Return a tensor's name without the parts that wrappers add, such as `_forward_module.`."""
    return _WRAPPER_ATTRIBUTE.sub("", name)


def _names_in_first_step(rank: Rank) -> set[object]:
    """Return the names of the models that step 0 calls, and of their weights."""
    names: set[object] = set()
    for forward in rank.steps[0].of_kind(Kind.FORWARD):
        names.add(forward.name)
        names.update(forward.hashes(Role.WEIGHT))
    return names
