"""The level `op`: finds the module and the line of the forward op that made an autograd node.

A dispatch mode sees only the sequence number of an op's node, as the result gets the node later.
Each thread counts those numbers by itself, and on a GPU checkpointing and `create_graph` make nodes
on a second thread. So an origin is kept by its number only until the node can be reached, which is
when the result is used. Then it moves into the node's own metadata.
"""

import threading
from typing import Any, NamedTuple

from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.torch_private.autograd import last_sequence_number, node_sequence_number

_METADATA_KEY = "ranktrace_origin"
_MAX_UNREACHED = 50_000  # bounds the memory; a node whose result is never used stays unreached


class Origin(NamedTuple):
    """Where an op was called."""

    module: str
    stack: Stack


class NodeOrigins:
    """The origins of the nodes that were made while the dispatch mode was on."""

    def __init__(self) -> None:
        self._this_thread = threading.local()  # `last_number`, of the node that it made last
        # By thread, and then by sequence number, oldest first.
        self._unreached: dict[int, dict[int, Origin]] = {}

    def note_op(self, origin: Origin) -> bool:
        """Call this before an op that has gradients enabled. Return whether it has a new node."""
        number = last_sequence_number()  # autograd has made the node by now
        if number == getattr(self._this_thread, "last_number", -1):
            return False
        self._this_thread.last_number = number
        unreached = self._unreached.setdefault(threading.get_ident(), {})
        unreached[number] = origin
        if len(unreached) > _MAX_UNREACHED:
            unreached.pop(next(iter(unreached)), None)
        return True

    def reach(self, tensors: list[NamedTensor]) -> None:
        """Store their origins in the nodes behind these tensors."""
        nodes: list[Any] = [named.tensor.grad_fn for named in tensors]
        while nodes:
            node = nodes.pop()
            if node is not None and _METADATA_KEY not in node.metadata:
                node.metadata[_METADATA_KEY] = self._take(node_sequence_number(node))
                for child, _ in node.next_functions:
                    nodes.append(child)

    def of(self, node: Any) -> Origin | None:
        """Return the origin of a node that the engine is running, if it is known."""
        metadata = node.metadata
        if _METADATA_KEY not in metadata:
            metadata[_METADATA_KEY] = self._take(node_sequence_number(node))
        origin: Origin | None = metadata[_METADATA_KEY]
        return origin

    def _take(self, number: int) -> Origin | None:
        """Most results are used by the thread that made them, so its numbers come first."""
        own = self._unreached.get(threading.get_ident(), {})
        for unreached in (own, *self._unreached.values()):
            if origin := unreached.pop(number, None):
                return origin
        return None
