"""Finds the name of the variable in which the user's program holds a model. It is for display."""

from collections.abc import Callable, Iterator
from itertools import islice

from torch.nn import Module

from ranktrace._tracer.runtime.snapshots.user_state import UserVariable, find_user_variables

_MOST_ATTRIBUTES = 1000


def variable_name(is_model: Callable[[Module], bool]) -> str | None:
    """Such as `critic` or `agent.actor`. Of several, the most direct in the outermost function."""
    found = []
    for place in _places():
        name = place.name.removeprefix("self.")
        is_module = issubclass(type(place.value), Module)
        if is_module and name != "self" and not name.startswith("_") and is_model(place.value):
            found.append(place._replace(name=name))
    if not found:
        return None
    fewest_dots = min(place.name.count(".") for place in found)
    direct = [place for place in found if place.name.count(".") == fewest_dots]
    # Places come innermost function first, and within one in the order of its variables.
    return next(place.name for place in direct if place.owner == direct[-1].owner)


def _places() -> Iterator[UserVariable]:
    """With the attributes of libraries' objects in variables, such as `trainer.ref_model`."""
    for place in find_user_variables([]):
        yield place
        if "." in place.name or issubclass(type(place.value), (type, Module)):
            continue
        try:  # past any override, so that none of the program's code runs
            attributes = object.__getattribute__(place.value, "__dict__")
        except AttributeError:
            continue
        if type(attributes) is dict:
            for key, value in list(islice(attributes.items(), _MOST_ATTRIBUTES)):
                if issubclass(type(value), Module):
                    yield place._replace(name=f"{place.name}.{key}", value=value)
