"""The names by which users refer to tensors, as in `trace show --tensor` and `Run.tensor()`.

Parameters and buffers have names of their own. The tensors of a batch, or of a module's output,
have only a position, so the role or the module's path is put in front: `batch:1`, `encoder.0:0`.
"""

import difflib

from ranktrace._analyzer.trace.events import Event
from ranktrace._tracer.format.vocabulary import Kind, Role

_MODULE_KINDS = (Kind.MODULE, Kind.MODULE_BACKWARD)
# The tensors of these events answer to the module's path or the logged name.
_KINDS_NAMED_BY_SUBJECT = (*_MODULE_KINDS, Kind.LOG)
_ROLES_NAMED_BY_ROLE = (Role.LOSS, Role.LOSS_SCALE, Role.BATCH, Role.INPUT, Role.OUTPUT)


def full_tensor_name(event: Event, role: str, name: str) -> str:
    """Return the user's name for the tensor that `event` read as `role` and stored as `name`."""
    if event.kind in _MODULE_KINDS:
        return f"{event.subject}:{name}"
    if role in _ROLES_NAMED_BY_ROLE:
        return f"{role}:{name}"
    return name


def matches_tensor_name(wanted: str, event: Event, role: str, name: str) -> bool:
    """Return whether the user's `wanted` means this tensor.

    A module's path, a logged name or a role such as `batch` means all of its tensors.
    """
    return (
        wanted == full_tensor_name(event, role, name)
        or (event.kind in _KINDS_NAMED_BY_SUBJECT and wanted == event.subject)
        or (role in _ROLES_NAMED_BY_ROLE and wanted == role)
    )


def suggest_tensor_name(wanted: str, names: set[str]) -> str:
    """Return the advice that ends the error message when `wanted` is not among `names`."""
    candidates = sorted(name for name in names if wanted and wanted in name)
    if not candidates:
        candidates = difflib.get_close_matches(wanted, sorted(names), n=1)
    if candidates:
        return f"did you mean {candidates[0]}?"
    return "`trace show --parameters` lists some"
