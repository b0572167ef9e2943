"""The JSON that the `trace` process and the process that runs a capsule exchange."""

import json
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from ranktrace._replay.capsule.run.details import CapsuleDetails
from ranktrace._replay.result import ReplayResult
from ranktrace._tracer.format.errors import TraceError

_Message = TypeVar("_Message")


@dataclass
class CapsuleRequest:
    """What the child is to do. It gets this as an argument."""

    path: str
    device: str | None
    precision: bool
    seconds_per_op: float  # of CPU time, besides what the sizes of the op's tensors allow
    progress_fd: int  # a file in which the child keeps what it is doing, in case it crashes
    answer_fd: int  # a file for the `CapsuleAnswer`


@dataclass
class CapsuleAnswer:
    """Either a result, or the message of an error."""

    result: ReplayResult[CapsuleDetails] | None = None
    error: str = ""

    def require_result(self) -> ReplayResult[CapsuleDetails]:
        """Return the result, or raise the child's error as a TraceError."""
        if self.result is None:
            raise TraceError(self.error)
        return self.result


def encode_message(message: CapsuleRequest | CapsuleAnswer) -> str:
    """Use the `json` module, which unlike msgspec's own encoder keeps infinite distances."""
    return json.dumps(msgspec.to_builtins(message))


def decode_message(text: str, message_type: type[_Message]) -> _Message:
    """Return the message that `encode_message` made this text from."""
    return msgspec.convert(json.loads(text), message_type)
