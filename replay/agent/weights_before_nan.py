"""Gives the replayed step the weights from which the recording's NaN came.

The replay of a nondeterministic job has drifted by then, and other weights may give no NaN.
"""

from pathlib import Path

from ranktrace._replay.agent.snapshot import SnapshotReader, TensorEntry
from ranktrace._replay.mailbox import WeightsBeforeNan
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import local_pieces
from ranktrace._tracer.torch_private.tensors import operators_unobserved


class WeightsRestorer:
    """Make it as the step begins. It acts before a batch or forward pass, once."""

    def __init__(self, recorder: Recorder, kept: WeightsBeforeNan) -> None:
        self.has_restored = False
        self._recorder = recorder
        self._kept = kept
        self._due_at: int | None = self._updates() + kept.updates
        recorder.hooks.before_batch_or_forward.append(self._restore_if_due)

    def _updates(self) -> int:
        return self._recorder.counts[Kind.OPTIMIZER_STEP, Phase.END]

    def _restore_if_due(self) -> None:
        if self._due_at is None or self._updates() < self._due_at:
            return
        self._due_at = None
        file = SnapshotReader(Path(self._kept.file))
        pieces = local_pieces(self._recorder.catalog.all_parameters())
        targets = {(piece.owner, piece.name): piece.tensor for piece in pieces}
        for entry, recorded_hash in zip(file.index["tensors"], self._kept.hashes, strict=True):
            target = targets.get((entry["owner"], entry["name"]))
            if target is None:
                continue
            # A copy from memory that the weight had left must not spoil an exact replay.
            if recorded_hash is None or recorded_hash == _hash_of(file, entry):
                self.has_restored |= file.fill(target, entry)


def _hash_of(file: SnapshotReader, entry: TensorEntry) -> int:
    with operators_unobserved():
        stored = file.load(entry | {"device": "cpu"})
        return int(fingerprint([stored]).result()["hash"][0])
