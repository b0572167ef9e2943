"""The op that a replay or a capsule blames, with the sentence that says what it did."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from ranktrace._replay.watchers.records import NanOrigin, NanSource, ObservedOp, TensorAccess
from ranktrace._tracer.format.vocabulary import Role

# The tensors that a NaN or Inf must not reach, the most telling first, each with the phrase that
# names it in a message. The braces stand for the tensor's name.
MUST_STAY_FINITE = {
    Role.LOSS: "the loss",
    Role.APPLIED_GRADIENT: "the gradient of {}",
    Role.UPDATED_WEIGHT: "{}",
    Role.UPDATED_BUFFER: "{}",
}


class FaultKind(StrEnum):
    """The kinds of fault. docs/replay.md says when each is reported."""

    NON_FINITE = "non-finite"
    EXCEPTION = "exception"
    DIVERGENCE = "divergence"
    NONDETERMINISM = "nondeterminism"
    TOUCH = "touch"  # no op is blamed; the ops that use a finding's tensors are only listed


@dataclass(frozen=True)
class ReplayFault:
    """The op at which the replayed step went wrong on one rank."""

    kind: FaultKind
    message: str
    rank: int
    op: ObservedOp
    touches: Sequence[TensorAccess] = ()  # the ops that read or wrote the tensors concerned


def is_intended(origin: NanOrigin, role: Role) -> bool:
    """Whether a non-finite value is probably meant to be in a tensor of this role.

    A buffer or an output may hold a mask, or the infinity that a running minimum starts from.
    """
    is_computed = origin.how in (NanSource.COMPUTED, NanSource.NATIVE)
    return role in (Role.UPDATED_BUFFER, Role.OUTPUT) and not is_computed


def non_finite_fault(origin: NanOrigin, rank: int, phrase: str) -> ReplayFault:
    """Blame the op where a NaN or Inf came from. `phrase` is as in `MUST_STAY_FINITE`."""
    reached = phrase.format(origin.reached)
    value = "NaN" if origin.output and origin.output.nan else "Inf"
    op = origin.title
    native_code = f"{op}, outside torch's ops"
    if not origin.op:
        native_code = "native code, in memory that this line allocates or is the first to read"
    messages = {
        NanSource.COMPUTED: f"The first {value} that reached {reached} was born in {op}.",
        NanSource.NATIVE: f"The first {value} that reached {reached} was born in {native_code}.",
        NanSource.CONSTANT: f"An infinite constant from {op} got through to {reached}.",
        NanSource.RECEIVED: f"NaN or Inf came out of {op}, and reached {reached}.",
        NanSource.UNINITIALISED: (
            f"Memory from {op} was read before anything had written it. It held NaN or Inf, and "
            f"that reached {reached}."
        ),
        NanSource.EARLIER: (
            f"NaN or Inf came into {op} from outside the step's ops, as with the data or "
            f"the weights, and reached {reached}."
        ),
        NanSource.UNSEEN: f"No watched op made the NaN or Inf in {reached}.",
    }
    return ReplayFault(FaultKind.NON_FINITE, messages[origin.how], rank, origin)


def exception_fault(op: ObservedOp, rank: int, exception: str, message: str) -> ReplayFault:
    """Blame the op that raised an exception of the type named `exception`."""
    text = f"{op.title} raised {exception}: {message}"
    return ReplayFault(FaultKind.EXCEPTION, text.splitlines()[0], rank, op)
