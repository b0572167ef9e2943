"""Tells a real difference between compiled and eager results from rounding and from chance.

Results that agree in one pair of runs need no more. One that does not must pass two more tests.

Rounding. How far rounding can move a result depends on the result: the gradient of a bias before
BatchNorm is nothing else. So the eager run is repeated with errors of that size added to its ops.

Chance. Inductor draws other random numbers than eager code does from the same seed. Pairs of runs
are therefore repeated with other seeds. If both sides have one distribution, a pair's difference is
as likely to point one way as the other. A fault makes all differences point the same way.
"""

import math
from typing import Any, NamedTuple

import torch

from ranktrace._replay.subjects.compiled.call import CompiledCall
from ranktrace._replay.subjects.compiled.results import CallResults, ResultKey

# Relative differences that are never reported. Correct calls stay below a tenth of these, but for
# results that are ruled by rounding.
_TOLERANCE = 0.005
_TOLERANCE_16_BIT = 0.05
_TENSOR_FLOAT_EPSILON = 2.0**-10
_JITTERED_RUNS = 3
# The added errors are about twice those of real rounding, so this is a margin of about ten.
_NOISE_MARGIN = 5.0
# A single number passes so many pairs by chance with probability 2**-19, and a tensor with less.
_RANDOM_PAIRS = 20
# With fewer elements, a result may be a count or an accuracy that one flipped argmax changes.
_FEW_ELEMENTS = 64

# Ops that round. Those that only move, select or compare values must keep them exact.
_ROUNDING_OPS = (
    *("add", "sub", "mul", "div", "lerp", "pow", "sqrt", "exp", "log", "sin", "cos", "tanh"),
    *("sigmoid", "gelu", "silu", "mm", "dot", "conv", "sum", "mean", "var", "std", "norm"),
    *("softmax", "attention", "rnn", "loss", "fft", "avg_pool", "upsample", "linalg", "_to_copy"),
)


class Difference(NamedTuple):
    """A result of the compiled call that is not the eager call's."""

    key: ResultKey
    relative: float  # the norm of the difference over the larger of the two norms
    detail: str  # a phrase such as "is zero", if there is more to say than how much it differs
    is_doubtful: bool  # it may be harmless, such as another choice among equal values


class Comparison(NamedTuple):
    """What came of comparing one call."""

    differences: list[Difference]
    unrepeatable: list[ResultKey]  # results that change from run to run, with no random draw
    has_gradients: bool
    has_drawn: bool


class _Pair(NamedTuple):
    eager: CallResults
    compiled: CallResults

    def vectors(self, key: ResultKey) -> tuple[torch.Tensor, torch.Tensor]:
        """Return both sides' vectors, of one length. A result that is absent is zero."""
        length = max(len(_vector(side, key)) for side in self)
        return _vector(self.eager, key, length), _vector(self.compiled, key, length)

    def distance(self, key: ResultKey) -> float:
        eager, compiled = self.vectors(key)
        return float((compiled - eager).norm())

    def size(self, key: ResultKey) -> float:
        return max(float(vector.norm()) for vector in self.vectors(key))


def compare(call: CompiledCall) -> Comparison:
    """Run a call both ways, as often as it takes to tell whether the results differ."""
    first = _Pair(call.run_eagerly(), call.run_compiled())
    has_gradients = first.eager.has_gradients and first.compiled.has_gradients
    has_drawn = first.eager.has_drawn or first.compiled.has_drawn
    is_16_bit = any(each.is_floating_point and each.itemsize <= 2 for each in call.dtypes)
    tolerance = _TOLERANCE_16_BIT if is_16_bit else _TOLERANCE
    keys = _comparable_keys(first, has_gradients)

    details = {}
    if torch.float16 not in call.dtypes:  # which overflows or not by the order of a sum
        details = {key: "is not finite" for key in keys if _non_finite_excess(first, key) > 0}
    keys = [key for key in keys if not _non_finite_excess(first, key)]
    suspects = [key for key in keys if first.distance(key) > tolerance * first.size(key)]
    unrepeatable: list[ResultKey] = []
    if has_drawn and suspects:
        distances, frozen = _beyond_chance(call, first, suspects, tolerance)
        details |= frozen
    else:
        distances = {key: first.distance(key) for key in suspects}
    distances = _beyond_rounding(call, first.eager, distances)
    if distances and not has_drawn:
        unrepeatable = _unrepeatable(call, first, distances)

    differences = []
    for key in dict.fromkeys([*distances, *details]):
        if key not in unrepeatable:
            relative = distances.get(key, 0.0) / (first.size(key) or 1.0)
            detail = details.get(key) or _detail(first, key)
            differences.append(Difference(key, relative, detail, _doubts(first, key, is_16_bit)))
    return Comparison(differences, unrepeatable, has_gradients, has_drawn)


def _comparable_keys(pair: _Pair, has_gradients: bool) -> list[ResultKey]:
    keys = []
    for key in pair.eager.sketches | pair.compiled.sketches:
        is_in_both = all(key in side.sketches for side in pair)
        is_optional = key.kind == "output" or any(key in side.created for side in pair)
        if (is_in_both or not is_optional) and (has_gradients or key.kind != "gradient"):
            keys.append(key)
    return keys


def _vector(results: CallResults, key: ResultKey, length: int = 0) -> torch.Tensor:
    sketch = results.sketches.get(key)
    vector = sketch.vector if sketch else torch.zeros(0, dtype=torch.float64, device="cpu")
    return torch.nn.functional.pad(vector, (0, max(length - len(vector), 0)))


def _non_finite_excess(pair: _Pair, key: ResultKey) -> int:
    """Return how many more of the compiled result's elements are not finite."""
    eager, compiled = (side.sketches.get(key) for side in pair)
    return (compiled.non_finite if compiled else 0) - (eager.non_finite if eager else 0)


def _beyond_chance(
    call: CompiledCall, first: _Pair, suspects: list[ResultKey], tolerance: float
) -> tuple[dict[ResultKey, float], dict[ResultKey, str]]:
    """Return how far the means are apart, and the results that are random on one side only."""
    pairs = [first]
    shifts = dict.fromkeys(suspects, 0.0)
    frozen = dict.fromkeys(suspects, "")
    while (shifts or frozen) and len(pairs) < _RANDOM_PAIRS:
        pairs.append(_Pair(call.run_eagerly(len(pairs)), call.run_compiled(len(pairs))))
        shifts = {key: _common_shift(pairs, key) for key in shifts}
        shifts = {key: it for key, it in shifts.items() if it > tolerance * first.size(key)}
        frozen = {key: _one_sided_randomness(pairs, key, tolerance) for key in frozen}
        frozen = {key: detail for key, detail in frozen.items() if detail}
    return shifts, frozen


def _common_shift(pairs: list[_Pair], key: ResultKey) -> float:
    """Estimate the norm of the mean difference. It is 0 if any two point away from each other."""
    differences = [compiled - eager for eager, compiled in (pair.vectors(key) for pair in pairs)]
    rows = torch.nn.utils.rnn.pad_sequence(differences, batch_first=True)
    products = (rows @ rows.T)[~torch.eye(len(rows), dtype=torch.bool, device="cpu")]
    return math.sqrt(products.mean()) if products.min() > 0 else 0.0


def _one_sided_randomness(pairs: list[_Pair], key: ResultKey, tolerance: float) -> str:
    """Say so if each new seed changes the result on one side, and none does on the other."""
    eager_moves, compiled_moves = [], []
    for pair in pairs[1:]:
        eager_moves.append(_Pair(pairs[0].eager, pair.eager).distance(key))
        compiled_moves.append(_Pair(pairs[0].compiled, pair.compiled).distance(key))
    least = tolerance * pairs[0].size(key)
    if not any(compiled_moves) and min(eager_moves) > least:
        return "is the same for every seed, while the eager one is random"
    if not any(eager_moves) and min(compiled_moves) > least:
        return "is random, while the eager one is the same for every seed"
    return ""


def _beyond_rounding(
    call: CompiledCall, eager: CallResults, distances: dict[ResultKey, float]
) -> dict[ResultKey, float]:
    for seed in range(_JITTERED_RUNS):
        if not distances:
            break
        noise = _Pair(eager, call.run_eagerly(listener=_Jitter(seed)))
        distances = {
            key: distance
            for key, distance in distances.items()
            if distance > _NOISE_MARGIN * noise.distance(key)
        }
    return distances


def _unrepeatable(
    call: CompiledCall, first: _Pair, distances: dict[ResultKey, float]
) -> list[ResultKey]:
    """Return the results that change when nothing has, as with a clock or an atomic sum."""
    repeats = [_Pair(first.compiled, call.run_compiled()), _Pair(first.eager, call.run_eagerly())]
    return [
        key
        for key, distance in distances.items()
        if any(_NOISE_MARGIN * repeat.distance(key) > distance for repeat in repeats)
    ]


def _detail(pair: _Pair, key: ResultKey) -> str:
    eager, compiled = pair.vectors(key)
    is_change = key.kind != "output" and not key.is_gradient
    if not compiled.any():
        return "is left unchanged, while eager code changes it" if is_change else "is zero"
    if is_change and not eager.any():
        return "is changed, while eager code leaves it alone"
    return ""


def _doubts(pair: _Pair, key: ResultKey, is_16_bit: bool) -> bool:
    eager, compiled = pair
    if key.kind == "counter" or (key in eager.assigned) != (key in compiled.assigned):
        return True  # often bookkeeping that is left out on purpose
    if key in eager.integers and key.kind == "output":
        return True  # sort, topk and argmax may order equal values either way
    is_small = len(_vector(eager, key)) < _FEW_ELEMENTS or key in eager.integers
    return is_16_bit and is_small and key not in eager.differentiable


class _Jitter:
    """An `OpListener` that moves each rounded value by up to one unit in its last place."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __call__(self, operator: Any, _inputs: object, computed: list[torch.Tensor]) -> None:
        if not any(part in operator.name() for part in _ROUNDING_OPS):
            return
        for tensor in computed:
            if tensor.is_floating_point() and tensor.itemsize > 1 and 0 not in tensor.stride():
                self._move(tensor.data)

    def _move(self, values: torch.Tensor) -> None:
        device = values.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        epsilon = torch.finfo(values.dtype).eps
        is_whole = (values == values.round()) & (values.abs() < 1 / epsilon)  # a mask or an index
        if values.dtype is torch.float32 and values.is_cuda:
            epsilon = _TENSOR_FLOAT_EPSILON
        wide = torch.promote_types(values.dtype, torch.float32)
        factors = torch.empty_like(values, dtype=wide)
        factors.uniform_(1 - epsilon, 1 + epsilon, generator=self._generators[device])
        values.mul_(factors.masked_fill_(is_whole, 1))
