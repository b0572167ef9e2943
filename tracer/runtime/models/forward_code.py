"""Finds the attributes that a module's `forward` can read, without observing any call."""

import dis
import functools
import inspect
from types import CodeType, FunctionType

_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})


def attributes_read_in_forward(kind: type) -> frozenset[str]:
    """Return the attributes that `forward` loads, or a method or property that it leads to."""
    found: set[str] = set()
    pending = ["forward"]
    while pending:
        name = pending.pop()
        for base in kind.__mro__:
            code = _code_of(vars(base).get(name))
            if code:
                new = _loaded_attributes(code) - found
                found |= new
                pending += new
    return frozenset(found)


def _code_of(member: object) -> CodeType | None:
    if type(member) is property:
        member = member.fget
    if type(member) is not FunctionType:
        return None
    function = inspect.unwrap(member)
    return function.__code__ if type(function) is FunctionType else None


@functools.lru_cache(256)
def _loaded_attributes(code: CodeType) -> frozenset[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname in _LOADS}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            names |= _loaded_attributes(constant)
    return frozenset(names)
