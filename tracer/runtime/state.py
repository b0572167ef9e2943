"""All the state of training at a step boundary, as a snapshot holds it."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .parcels import Parcel
from .pieces import Named, pieces, tensors_in
from .recorder import Recorder
from .rng import generator_states
from .stacks import users_frames
from .updates import is_wrapper

_MOST_TENSORS_IN_A_VARIABLE = 4096
_LEAST_ROOM_FOR_VARIABLES = 16 << 20


def gather_state(recorder: Recorder, parcel: Parcel) -> dict[str, Any]:
    """From attributes, since `state_dict` runs the user's hooks and may issue collectives."""
    catalog = recorder.catalog
    parameters = catalog.all_parameters()
    buffers = [named for model in catalog.models() for named in catalog.buffers(model)]
    known = {id(named.tensor): named for named in parameters + buffers}
    state: dict[str, Any] = {"weights": parcel.add(parameters, "weights")}
    room = max(2 * parcel.size, _LEAST_ROOM_FOR_VARIABLES)  # enough for an average of the weights
    state |= {
        "buffers": parcel.add(buffers, "buffers"),
        "optimizers": {},
        "schedulers": {},
        "scalers": {},
    }
    for thing, label in recorder.labels.items():
        if isinstance(thing, Optimizer) and not is_wrapper(thing):
            state["optimizers"][label] = _optimizer(parcel, label, thing, known)
        elif isinstance(thing, LRScheduler):
            state["schedulers"][label] = parcel.encode(_attributes(thing), "schedulers", label)
        elif isinstance(thing, GradScaler):
            state["scalers"][label] = parcel.encode(vars(thing), "scalers", label)
    state["rng"] = parcel.encode(generator_states(), "rng")
    return state | _variables(parcel, known, room)


def _optimizer(
    parcel: Parcel, label: str, optimizer: Optimizer, known: dict[int, Named]
) -> dict[str, Any]:
    grouped = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    keys = [key for key in optimizer.state if isinstance(key, torch.Tensor)]
    entries = []
    for number, tensor in enumerate({id(each): each for each in grouped + keys}.values()):
        named = known.get(id(tensor)) or Named(f"tensor{number}", tensor)
        entry: dict[str, Any] = {"owner": named.owner, "name": named.name}
        path = ("optimizers", label, named.owner, named.name)
        if id(tensor) not in known:  # a master copy, or a flat partition
            entry["value"] = parcel.encode(tensor, *path, "value")
            known[id(tensor)] = named
        entry["state"] = parcel.encode(optimizer.state.get(tensor, {}), *path, "state")
        entries.append(entry)
    groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    return {"groups": parcel.encode(groups, "optimizers", label, "groups"), "parameters": entries}


def _attributes(value: Any) -> Any:
    if isinstance(value, list):
        return [_attributes(item) for item in value]
    if isinstance(value, LRScheduler):
        return {
            name: _attributes(item) for name, item in vars(value).items() if name != "optimizer"
        }
    return value


def _variables(parcel: Parcel, known: dict[int, Named], room: int) -> dict[str, Any]:
    """Smallest first, since a variable may hold a whole dataset."""
    found: dict[int, Named] = {}
    for function, variables in _frames():
        for variable, value in variables.items():
            for named in tensors_in(value, str(variable), _MOST_TENSORS_IN_A_VARIABLE):
                if id(named.tensor) not in known:
                    found.setdefault(id(named.tensor), named._replace(owner=function))
    stored, omitted = [], []
    for piece in sorted(pieces(found.values()), key=_size):
        room -= _size(piece)
        if room >= 0:
            stored += parcel.add([piece], "variables")
        else:
            omitted.append([piece.owner, piece.name])
    return {"variables": stored, "omitted": omitted}


def _frames() -> Iterator[tuple[str, dict[str, Any]]]:
    modules: dict[int, dict[str, Any]] = {}
    for frame in users_frames():
        modules[id(frame.f_globals)] = frame.f_globals
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = frame.f_locals
            yield frame.f_code.co_qualname, dict(variables)
            # Before 3.13 the frame keeps this copy of its variables, and with it their tensors.
            # More references than ours and the frame's mean that the program holds it too.
            if sys.version_info < (3, 13) and sys.getrefcount(variables) <= 3:
                for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
                    variables.pop(name, None)
    for variables in modules.values():
        public = {name: value for name, value in variables.items() if not name.startswith("__")}
        yield str(variables.get("__name__")), public


def _size(piece: Named) -> int:
    return piece.tensor.numel() * piece.tensor.itemsize
