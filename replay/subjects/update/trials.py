"""Runs fresh copies of an optimizer on stand-in weights, with gradients of our choice."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ranktrace._replay.subjects.isolation import isolated
from ranktrace._replay.subjects.update.copying import copy_with
from ranktrace._replay.subjects.update.optimizers import (
    Group,
    groups_of,
    number,
    parameters_in,
    parameters_of,
)
from ranktrace._replay.subjects.update.outer_state import (
    outer_state_restored,
    outer_tensors,
    outer_variables,
)
from ranktrace._replay.subjects.update.torch_private import global_step_hooks_off
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack

# Enough to tell bias corrections apart, and to pass the first updates of RAdam or Lookahead.
UPDATES = 12
# Before a setting is said to have no effect, it gets this long to show one.
MANY_UPDATES = 120
# Far above Adam's epsilon, and yet the norm of all gradients stays below the usual clipping limit.
_GRADIENT_SIZE = 3e-3
_WEIGHTS_IN_A_TRIAL = 16


@dataclass(frozen=True, kw_only=True)
class Trial:
    """How one trial differs from the optimizer's own first updates."""

    updates: int = UPDATES
    weight_factor: float = 1.0  # 0 takes weight decay and rounding out of the updates
    # Takes the numbers of the update and the weight, and returns a factor for that gradient.
    gradient_factor: Callable[[int, int], float] = lambda _update, _weight: 1.0
    settings: Mapping[str, Any] = field(default_factory=dict)  # set wherever they are kept
    prepare: Callable[[Any], None] | None = None  # changes the copy in any other way
    step: Callable[[Any], object] = lambda optimizer: optimizer.step()
    all_weights: bool = False  # and not only the first of each group
    repeats_rows: bool = False  # a sparse gradient lists each row twice, with half its value


@dataclass(frozen=True)
class WeightPath:
    """What became of one weight in a trial. Tensors are float64, with a row for each update."""

    index: int  # among the optimizer's trainable tensors
    group: int
    dimensions: int
    start: torch.Tensor
    gradients: torch.Tensor
    steps: torch.Tensor  # what each update added to the weight


class TrialOp(NamedTuple):
    """An op of a trial, for finding the line that does something."""

    update: int
    stack: Stack
    numbers: tuple[float, ...]  # its arguments that are single numbers
    writes_weight: bool


class OptimizerTrials:
    """Trials of one optimizer. `template` is a `shrunk_copy` from before its first update."""

    def __init__(self, optimizer: Any, template: Any, names: list[str]) -> None:
        self.name = type(optimizer).__name__
        self.names = names  # of the weights, by `WeightPath.index`
        self.template = template
        self.groups: list[Group] = groups_of(template)
        self._live = parameters_of(optimizer)
        self.sparse = {
            index
            for index, weight in enumerate(self._live)
            if weight.grad is not None and weight.grad.is_sparse
        }
        self._outer = outer_variables(type(optimizer))
        for group, live_group in zip(self.groups, groups_of(optimizer), strict=False):
            # A warm-up begins at a rate of 0.
            if number(group.get("lr")) == 0 and number(live_group.get("lr")):
                group["lr"] = number(live_group["lr"])

    def run(self, trial: Trial) -> list[WeightPath]:
        """Return the path of each weight. Raise `CannotRun` if no copy of the optimizer runs."""
        dtype, needs_all_weights = self._workable
        return self._run(trial, dtype, trial.all_weights or needs_all_weights)

    @functools.cached_property
    def plain(self) -> list[WeightPath]:
        """The trial that changes nothing."""
        return self.run(Trial())

    @functools.cached_property
    def from_zero(self) -> list[WeightPath]:
        """The trial in which the updates follow from the gradients alone."""
        return self.run(gradients_alone())

    def line_of_write(self) -> Stack:
        """Return the line that last writes a weight in an update."""
        writes = [op.stack for op in self._ops if op.writes_weight]
        return writes[-1] if writes else ()

    def line_using(self, *values: float) -> Stack:
        """Return the first line that hands one of these numbers to an op, with either sign."""
        for op in self._ops:
            for given in op.numbers:
                if any(abs(abs(given) - value) <= 1e-9 * value for value in values):
                    return op.stack
        return self.line_of_write()

    def line_using_count(self) -> Stack:
        """Return the first line whose numbers change from one update to the next."""
        earlier = [op for op in self._ops if op.update == 1]
        later = [op for op in self._ops if op.update == 2]
        for first, second in zip(earlier, later, strict=False):
            if first.numbers != second.numbers:
                return first.stack
        return self.line_of_write()

    @functools.cached_property
    def _ops(self) -> list[TrialOp]:
        ops: list[TrialOp] = []
        self._run(Trial(updates=3), *self._workable, ops=ops)
        return ops

    @functools.cached_property
    def _workable(self) -> tuple[torch.dtype, bool]:
        """The finest dtype that the optimizer accepts, and whether it needs all its weights."""
        for all_weights in (False, True):
            for dtype in (torch.float64, torch.float32):
                try:
                    self._run(Trial(updates=2), dtype, all_weights)
                except CannotRun:
                    raise
                except Exception as error:
                    failure = type(error).__name__
                else:
                    return dtype, all_weights
        raise CannotRun(f"a copy of {self.name} fails on stand-in weights with {failure}")

    def _run(
        self, trial: Trial, dtype: torch.dtype, all_weights: bool, ops: list[TrialOp] | None = None
    ) -> list[WeightPath]:
        optimizer = self._fresh(trial, dtype)
        chosen = _choose_weights(optimizer, all_weights)
        weights = [weight for _, _, weight in chosen]
        gradients = [_gradients(trial, index, weight) for index, _, weight in chosen]
        values = [[_flat(weight)] for weight in weights]
        update = 0

        def note_op(arguments: list[Any], written: list[torch.Tensor]) -> None:
            assert ops is not None
            addresses = {weight.data_ptr() for weight in weights}
            writes_weight = any(tensor.data_ptr() in addresses for tensor in written)
            numbers = tuple(each for each in map(number, arguments) if each is not None)
            ops.append(TrialOp(update, current_stack(), numbers, writes_weight))

        live = [*self._live, *outer_tensors(self._outer)]
        live += [parameter.grad for parameter in self._live if parameter.grad is not None]
        torch.default_generator.manual_seed(0)  # an optimizer may add noise
        with outer_state_restored(self._outer) as changed, global_step_hooks_off():
            for update in range(trial.updates):
                for (index, _, weight), gradient in zip(chosen, gradients, strict=True):
                    given = gradient[update].view(weight.shape).to(weight.dtype, copy=True)
                    weight.grad = _by_row(given, trial) if index in self.sparse else given
                with isolated(self.name, live, None if ops is None else note_op):
                    trial.step(optimizer)
                for weight, path in zip(weights, values, strict=True):
                    path.append(_flat(weight))
        if changed:
            raise CannotRun(f"{self.name} keeps `{changed[0]}` outside itself, so no copy is fresh")
        paths = []
        for (index, group, weight), gradient, path in zip(chosen, gradients, values, strict=True):
            steps = torch.stack(path).diff(dim=0)
            paths.append(WeightPath(index, group, weight.dim(), path[0], gradient, steps))
        return paths

    def _fresh(self, trial: Trial, dtype: torch.dtype) -> Any:
        weights_by_shape: dict[torch.Size, list[torch.Tensor]] = {}
        for weight in parameters_of(self.template):
            weights_by_shape.setdefault(weight.shape, []).append(weight.detach().to(dtype))

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor.clone()
            made = tensor.to(dtype, copy=True)
            # Slow or master copies of the weights must stay equal to them.
            if any(map(made.equal, weights_by_shape.get(made.shape, ()))):
                made *= trial.weight_factor
            return made

        optimizer = copy_with(self.template, convert)
        for table in settings_tables(optimizer):
            for key, value in trial.settings.items():
                if number(table.get(key)) is not None or isinstance(table.get(key), bool):
                    table[key] = value
        if trial.prepare:
            trial.prepare(optimizer)
        return optimizer


def gradients_alone(**changes: Any) -> Trial:
    """Return a trial without the influence of the weights, their decay and epsilon."""
    return Trial(weight_factor=0.0, settings={"weight_decay": 0.0, "eps": 1e-16}, **changes)


def settings_tables(optimizer: Any) -> list[Group]:
    """Return each place in which an optimizer may keep a setting under its own name."""
    return [*groups_of(optimizer), vars(optimizer).get("defaults", {}), vars(optimizer)]


def are_same(first: list[WeightPath], second: list[WeightPath]) -> bool:
    """Return whether two trials have moved all weights alike, bit for bit."""
    return all(one.steps.equal(other.steps) for one, other in zip(first, second, strict=True))


def moves(paths: list[WeightPath]) -> bool:
    """Return whether a trial has moved any weight, and left all finite."""
    is_finite = all(path.steps.isfinite().all() for path in paths)
    return is_finite and any(path.steps.any() for path in paths)


def _choose_weights(optimizer: Any, all_weights: bool) -> list[tuple[int, int, torch.Tensor]]:
    """Return the index, group and tensor of the weights of a trial, and drop all others."""
    groups = groups_of(optimizer)
    members = [parameters_in(group) for group in groups]
    keeps_all = all_weights or sum(map(len, members)) <= _WEIGHTS_IN_A_TRIAL
    chosen: list[tuple[int, int, torch.Tensor]] = []
    first_index = 0
    for place, (group, weights) in enumerate(zip(groups, members, strict=True)):
        kept = weights
        if not keeps_all and isinstance(group.get("params"), list):
            share = max(_WEIGHTS_IN_A_TRIAL // len(groups), 1) if place < _WEIGHTS_IN_A_TRIAL else 0
            kept = group["params"] = weights[:share]
        for index, weight in enumerate(kept, first_index):
            chosen.append((index, place, weight))
        first_index += len(weights)
    return chosen


def _gradients(trial: Trial, index: int, weight: torch.Tensor) -> torch.Tensor:
    """Return gradients that vary in size, and that keep their sign in three updates out of four."""
    generator = torch.Generator().manual_seed(index)

    def uniform() -> torch.Tensor:
        return torch.rand(weight.numel(), generator=generator, dtype=torch.float64, device="cpu")

    usual_sign = (uniform() - 0.5).sign()
    rows = []
    for update in range(trial.updates):
        size = _GRADIENT_SIZE * trial.gradient_factor(update, index) * (0.5 + uniform())
        rows.append(size * usual_sign * (uniform() - 0.25).sign())
    return torch.stack(rows)


def _by_row(gradient: torch.Tensor, trial: Trial) -> torch.Tensor:
    """Return a sparse gradient as an embedding gives it, which is not marked as coalesced."""
    times = 2 if trial.repeats_rows else 1
    rows = torch.arange(len(gradient), device="cpu").repeat(times)
    values = torch.cat([gradient / times] * times)
    return torch.sparse_coo_tensor(rows[None], values, gradient.shape, check_invariants=False)


def _flat(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().flatten().to(torch.float64, copy=True)
