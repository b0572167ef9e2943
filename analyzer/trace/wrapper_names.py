"""Traces of the first release name models and tensors after wrappers such as Fabric's and Opacus'.

Later ones name them after the module inside, so the calls of two such runs do not pair up.
"""

import re

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind, Role

_PREFIX = re.compile(r"(?<![^.])(module|_module|_forward_module)\.")


def names_wrappers(rank: Rank) -> bool:
    """Whether its recorder took a library's wrapper for the model. It knew no variables either."""
    models = rank.of_kind(Kind.MODEL)
    return bool(models) and "variable" not in models[0].details


def are_named_differently(ours: Rank, theirs: Rank) -> bool:
    return names_wrappers(ours) != names_wrappers(theirs) and _names(ours) != _names(theirs)


def without_wrappers(name: str) -> str:
    return _PREFIX.sub("", name)


def _names(rank: Rank) -> set[object]:
    """Of the models that step 0 calls, and of their weights."""
    names: set[object] = set()
    for forward in rank.steps[0].of_kind(Kind.FORWARD):
        names.add(forward.name)
        names.update(forward.hashes(Role.WEIGHT))
    return names
