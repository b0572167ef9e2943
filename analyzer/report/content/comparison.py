"""Puts a diff into words: what differs in one divergence, and how much was compared.

`trace diff`, the reports and `trace replay` share these sentences.
"""

import math

from ranktrace._analyzer.compare.divergence import CHECKPOINT, Divergence
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.sections import ElementwiseDiff
from ranktrace._analyzer.words import counted, percent, some_of
from ranktrace._tracer.format.vocabulary import DEEP_ROLES, Role

# How a sentence refers to a tensor of each role. The tensor's name fills the braces.
_TENSOR_PHRASES: dict[str, str] = {
    Role.WEIGHT: "the weight {}",
    Role.UPDATED_WEIGHT: "the weight {} after the update",
    Role.LOCAL_GRADIENT: "the local gradient of {}",
    Role.CARRIED_GRADIENT: "the accumulated gradient of {}",
    Role.GRADIENT: "the gradient of {}",
    Role.APPLIED_GRADIENT: "the applied gradient of {}",
    Role.BUFFER: "the buffer {}",
    Role.UPDATED_BUFFER: "the buffer {} after the update",
    Role.RNG_BEFORE: "the state of {}'s random number generator",
    Role.RNG_AFTER: "the state of {}'s random number generator",
    Role.SENT: "what went into {}",
    Role.RECEIVED: "the result of {}",
    Role.BATCH: "item {} of the batch",
    Role.INPUT: "input {} of the forward pass",
    Role.OUTPUT: "output {} of the forward pass",
    Role.SAMPLE: "sample {} of the input",
    Role.INNER_INPUT: "input {}",
    Role.INNER_OUTPUT: "output {}",
    Role.INNER_INPUT_GRADIENT: "the gradient of input {}",
    Role.INNER_OUTPUT_GRADIENT: "the gradient of output {}",
    Role.LOADED: "the loaded weight {}",
    Role.LOGGED: "the logged value {}",
    Role.LOSS: "the loss",
    Role.LOSS_SCALE: "the loss scale",
    Role.GRADIENT_NORM: "the gradient norm",
}
_CHECKPOINT_PARTS = {"rng": "generators", "data": "position in the data"}
# For the kinds of compared value whose own name is not a noun.
_COMPARED_NOUNS = {
    "collective": "communicated tensor",
    "rng": "generator state",
    "batch": "batch item",
    "loaded": "loaded weight",
    "logged": "logged value",
}


def describe_divergence(diff: DiffResult, divergence: Divergence) -> str:
    """Return a clause such as `the gradient of 0.weight differs by about 12%`."""
    if divergence.values:
        return _describe_values(diff, divergence, divergence.values)
    subject = _TENSOR_PHRASES.get(divergence.role, "{}").format(divergence.name)
    if divergence.role in DEEP_ROLES:
        subject += f" of {divergence.event.name}"
    # The diff looks more closely at its first divergence only.
    if diff.explanation.carried and divergence is diff.first:
        subject += f" ({some_of(diff.explanation.carried)})"
    if diff.explanation.elements and divergence is diff.first:
        return f"{subject} {_describe_elements(diff.explanation.elements)}"
    if divergence.kind == "rng":
        return f"{subject} differs"
    return f"{subject} differs by {percent(divergence.distance, estimate=True)}"


def describe_compared(diff: DiffResult) -> str:
    """Return what a diff compared, such as `24 weights, 16 gradients and 2 batch items`."""
    parts = []
    for kind, count in diff.compared.most_common():
        if count:
            parts.append(counted(count, _COMPARED_NOUNS.get(kind, kind.replace("_", " "))))
    return some_of(parts, len(parts))


def _describe_values(diff: DiffResult, divergence: Divergence, values: tuple[str, str]) -> str:
    """Describe a divergence in something other than a tensor, such as a learning rate."""
    value_a, value_b = values
    if divergence.role == CHECKPOINT:
        part = _CHECKPOINT_PARTS.get(divergence.name, divergence.name)
        return f"the resume did not restore the {part}: {value_b}"
    side_a, side_b = diff.sides
    return f"{divergence.name}: {value_a} in {side_a}, {value_b} in {side_b}"


def _describe_elements(elements: ElementwiseDiff) -> str:
    """Describe the exact difference, which is known when both traces hold the whole tensor."""
    if elements.flipped_bit is not None:
        return "differs in a single flipped bit"
    text = "differs"
    if math.isfinite(elements.distance):
        text += f" by {100 * elements.distance:.3g}%"
    if elements.total > 1:
        text += f" in {elements.differing:,} of {elements.total:,} elements"
    return text
