"""Makes the functions that call an operator again, with the random numbers that it drew."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ranktrace._replay.subjects.backward.torch_private import OperatorSchema

# Ops write to these arguments although their schemas do not say so.
UNDECLARED_WRITES = ("running_mean", "running_var", "dropout_state")
# A sparse gradient cannot be sent back through a view, and attention that needed no gradient in the
# step may need one in a run.
_CHANGED_FLAGS = {"sparse": False, "sparse_grad": False, "compute_log_sumexp": True}


class GeneratorStates:
    """The states of the generators that a call on these tensors may draw from, before the call."""

    def __init__(self, tensors: Iterable[torch.Tensor], own: torch.Generator | None = None) -> None:
        generators = [own or torch.default_generator]
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            generators.append(torch.cuda.default_generators[device.index])
        self._states = [(generator, generator.get_state()) for generator in generators]

    def add(self, generator: torch.Generator) -> None:
        """Note a generator of the program's own, before it first draws inside the call."""
        self._states.insert(0, (generator, generator.get_state()))  # the earliest is set last

    def forget_unused(self) -> None:
        """Keep only the states of generators that have drawn since."""
        self._states = [pair for pair in self._states if not pair[0].get_state().equal(pair[1])]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Draw the same numbers again inside the block, and leave the generators as they were."""
        current = [(generator, generator.get_state()) for generator, _ in self._states]
        for generator, state in self._states:
            generator.set_state(state)
        try:
            yield
        finally:
            for generator, state in current:
                generator.set_state(state)


def operator_call(
    operator: Any, schema: OperatorSchema, omitted: frozenset[str], states: GeneratorStates | None
) -> Callable[[dict[str, Any]], list[Any]]:
    """Return the `TapeOp.call` of an operator. The step left the `omitted` arguments unsaid."""

    def call(arguments: dict[str, Any]) -> list[Any]:
        given = dict(arguments)
        for name in (*schema.written, *UNDECLARED_WRITES):
            if name in given:
                given[name] = map_tensors(given[name], torch.clone)
        for name, flag in _CHANGED_FLAGS.items():
            if isinstance(given.get(name), bool):
                given[name] = flag
        for name in omitted:  # a default in a schema may be a number that stands for an enum
            if given[name] is schema.defaults[name]:
                del given[name]
        args = []
        for name in schema.names:
            if name in schema.keyword_only or name not in given:
                break
            args.append(given[name])
        kwargs = {name: given[name] for name in schema.names[len(args) :] if name in given}
        # The overload that has `out=` has no derivative.
        function = operator.overloadpacket if schema.out_arguments else operator
        with states.restored() if states else contextlib.nullcontext():
            result = function(*args, **kwargs)
        written = [given[name] for name in schema.written if name in given]
        return outputs_of(written, result)

    return call


def outputs_of(written: list[Any], result: Any) -> list[Any]:
    """Return the tensors that an op wrote, and then the other items of its result."""
    outputs: list[Any] = tensors_among(written)
    written_ids = set(map(id, outputs))
    return outputs + [item for item in _items_of(result) if id(item) not in written_ids]


def tensors_among(arguments: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among arguments, and in those that are lists."""
    return [item for item in _items_of(list(arguments)) if isinstance(item, torch.Tensor)]


def map_tensors(argument: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    """Return an argument with each of its tensors converted."""
    if isinstance(argument, torch.Tensor):
        return convert(argument)
    if type(argument) in (list, tuple):
        return type(argument)(map_tensors(item, convert) for item in argument)
    return argument


def _items_of(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value]
    return [item for part in value for item in _items_of(part)]
