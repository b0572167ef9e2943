"""Records the `model` event, which introduces a model before the first event that names it.

Besides the model's parameters, the event says two things for display: the line at which the model
got its weights, and the variable in which the program holds it.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from torch.nn import Module

from ranktrace._tracer.format.event_details import ModelDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.catalog import TrackedModel
from ranktrace._tracer.runtime.process.stacks import Stack, construction_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.user_state import UserVariable, find_user_variables
from ranktrace._tracer.runtime.tensors.named import locate_pieces
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.modules import NORMALISATION_CLASS, own_buffers

# A program that makes a model in every step would pay for the search for its variable each time.
_MAX_NAMED_MODELS = 32
_MAX_ATTRIBUTES_SEARCHED = 1000

_module_origins: IdentityMap[Module, Stack] = IdentityMap()
_copied_modules: IdentityMap[Module, bool] = IdentityMap()
_pretrained_modules: IdentityMap[Module, bool] = IdentityMap()
# From adapters. Each says whether a model advances the generator without any dropout.
idle_draw_checks: list[Callable[[Module], bool]] = []


def note_origin(module: Module, *, again: bool = False) -> None:
    """Remember the line that constructs a module, or with `again`, that moves it off `meta`."""
    if again or _module_origins.get(module) is None:
        _module_origins[module] = construction_stack()


def note_copy(module: Module) -> None:
    """Remember that a module is made by `copy.deepcopy` or by unpickling, and at which line."""
    note_origin(module)
    _copied_modules[module] = True


def note_pretrained(module: Module) -> None:
    """Remember that a library has loaded a module's weights, without `load_state_dict`."""
    _pretrained_modules[module] = True


def declare_model(recorder: Recorder, model: TrackedModel) -> None:
    """Record a model's `model` event, unless the trace has it already."""
    root = model.root()
    if root is None or not recorder.is_first_time((Kind.MODEL, model.label)):
        return
    catalog = recorder.catalog
    parameters = catalog.parameters(model)
    frozen = locate_pieces(named for named in parameters if not named.tensor.requires_grad)
    details: ModelDetails = {
        "class": type(root).__name__,
        "born": model.born,
        "devices": sorted({str(named.tensor.device) for named in parameters}),
        "frozen": [piece.name for piece in frozen],
        "tied": catalog.ties(model),
        "statistics": _running_statistics(root, catalog.buffers(model)),
        "watched": True,
    }
    if _copied_modules.get(root):
        details["copied"] = True
    if any(map(_pretrained_modules.get, root.modules())):
        details["pretrained"] = True
    if any(check(root) for check in idle_draw_checks):
        details["idle_draws"] = True
    if catalog.unwraps_libraries and recorder.counts[Kind.MODEL, Phase.INSTANT] < _MAX_NAMED_MODELS:
        details["variable"] = _variable_name(lambda module: catalog.unwrap(module) is root)
    recorder.event(Kind.MODEL, model.label, details, stack=_module_origins.get(root))


def _running_statistics(root: Module, buffers: TensorList) -> list[str]:
    """Return the names of those buffers that belong to normalisation layers."""
    ids: set[int] = set()
    for module in root.modules():
        if isinstance(module, NORMALISATION_CLASS):
            ids.update(id(tensor) for _, tensor in own_buffers(module))
    return [named.name for named in buffers if id(named.tensor) in ids]


def _variable_name(is_model: Callable[[Module], bool]) -> str | None:
    """Return the name by which the program holds a model, such as `critic` or `agent.actor`.

    Of several names, the one with the fewest dots wins, and then that in the outermost function.
    """
    found = []
    for variable in _candidate_variables():
        name = variable.name.removeprefix("self.")
        is_module = issubclass(type(variable.value), Module)
        if is_module and name != "self" and not name.startswith("_") and is_model(variable.value):
            found.append(variable._replace(name=name))
    if not found:
        return None
    fewest_dots = min(variable.name.count(".") for variable in found)
    direct = [variable for variable in found if variable.name.count(".") == fewest_dots]
    # Variables come innermost function first, and within a function in their own order.
    outermost = [variable for variable in direct if variable.owner == direct[-1].owner]
    return outermost[0].name


def _candidate_variables() -> Iterator[UserVariable]:
    """Yield the user's variables, and modules on libraries' objects, like `trainer.ref_model`."""
    for variable in find_user_variables([]):
        yield variable
        if "." in variable.name or issubclass(type(variable.value), (type, Module)):
            continue
        try:  # bypassing any override, so that none of the program's code runs
            attributes = object.__getattribute__(variable.value, "__dict__")
        except AttributeError:
            continue
        if type(attributes) is not dict:
            continue
        for key, value in list(islice(attributes.items(), _MAX_ATTRIBUTES_SEARCHED)):
            if issubclass(type(value), Module):
                yield variable._replace(name=f"{variable.name}.{key}", value=value)
