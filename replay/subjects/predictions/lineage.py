"""Which values of a tape follow from the weights and from the inputs, and what kinds ops are of."""

from collections.abc import Iterable

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, ops_leading_to

MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "linear", "_grouped_mm")
SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
STATISTICS = ("mean", "sum", "var", "std", "var_mean", "std_mean", "max", "min", "amax", "amin")
_RECURRENT_PARTS = ("rnn", "lstm", "gru")


def is_attention(op: TapeOp) -> bool:
    """Return whether an op is one of the fused kernels of attention."""
    return "attention" in op.name


def is_recurrent(op: TapeOp) -> bool:
    """Return whether an op is a fused recurrent layer."""
    return any(part in op.name for part in _RECURRENT_PARTS) and "grouped" not in op.name


def is_convolution(op: TapeOp) -> bool:
    """Return whether an op is a convolution of any dimension."""
    return "convolution" in op.name


def descendants(ops: Iterable[TapeOp], values: Iterable[Value]) -> set[Value]:
    """Return these values, and all that the ops compute from them. The ops must be in order."""
    found = set(values)
    for op in ops:
        if any(read.value in found for read in op.reads):
            found.update(op.results)
    return found


def is_drawn_from_normal(value: Value) -> bool:
    """Return whether a value is Gaussian noise, or was computed from that and from no weight."""
    ops = ops_leading_to([value], through_stored=True)
    if any(read.value.weight for op in ops for read in op.reads):
        return False
    return any(op.name.startswith(("randn", "normal")) for op in ops)


class Lineage:
    """Divides the ops of a loss into the model's layers and the loss's own arithmetic."""

    def __init__(self, ops: list[TapeOp], inputs: Iterable[Value]) -> None:
        weights = [read.value for op in ops for read in op.reads if read.value.weight]
        self.from_weights = descendants(ops, weights)
        self.from_inputs = descendants(ops, inputs)
        self.layers = [op for op in ops if self._is_layer(op)]
        self._before_layers: set[TapeOp] = set(self.layers)
        for op in reversed(ops):
            if op in self._before_layers:
                producers = (read.value.producer for read in op.reads if read.value.is_computed)
                self._before_layers.update(filter(None, producers))

    def is_weight(self, read: Read) -> bool:
        """Return whether a tensor is a weight, or is computed from weights and from no input."""
        return read.value in self.from_weights and read.value not in self.from_inputs

    def is_activation(self, read: Read) -> bool:
        """Return whether a tensor is computed from both weights and inputs."""
        return read.value in self.from_weights and read.value in self.from_inputs

    def is_in_loss(self, op: TapeOp) -> bool:
        """Return whether an op comes after the model's last layer."""
        return op not in self._before_layers

    def _is_layer(self, op: TapeOp) -> bool:
        """Return whether an op multiplies what follows from an input with a matrix of weights."""
        if op.name not in MATRIX_PRODUCTS and not is_convolution(op) and not is_recurrent(op):
            return False
        reads = op.reads
        has_matrix = any(self.is_weight(read) and len(read.shape) > 1 for read in reads)
        return has_matrix and any(read.value in self.from_inputs for read in reads)
