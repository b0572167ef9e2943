"""Lets one rank run without its peers.

The rank gets a fake process group, and each collective is answered with the result that
`--keep collectives` stored during the recording.
"""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from ranktrace._replay.agent.snapshot import SnapshotReader, TensorEntry
from ranktrace._replay.mailbox import Mailbox, MailTopic, SingleRankConfig
from ranktrace._tracer.format.settings import COLLECTIVES
from ranktrace._tracer.probes.collectives import stand_ins
from ranktrace._tracer.runtime.collectives.kept_results import CollectiveOutput
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.distributed import completed_work, fake_process_groups


class _StoredResult(NamedTuple):
    file: SnapshotReader
    tensors: list[TensorEntry]


def install_fake_peers(recorder: Recorder, mailbox: Mailbox) -> None:
    """Replace the process groups of this process, if the replay is of a single rank."""
    message = mailbox.read(MailTopic.SINGLE_RANK, 0)
    if message is None:
        return
    config = SingleRankConfig(**message)

    def exit_if_other_rank(rank: int) -> None:
        """A script that spawns its ranks itself has started them all."""
        if rank != config.rank:
            os._exit(0)

    fake_process_groups(_rendezvous_with_nobody, exit_if_other_rank)
    stand_ins.append(_StoredCollectives(recorder, config.files).deliver)


def _rendezvous_with_nobody(
    url: str, rank: int = -1, world_size: int = -1, **_options: Any
) -> Iterator[tuple[Any, int, int]]:
    """A rendezvous handler for torch.distributed that returns a local store at once."""
    query = parse_qs(urlparse(url).query)

    def setting(name: str, given: int | None) -> int:
        if given is not None and given >= 0:
            return given
        return int(query[name][0] if name in query else os.environ[name.upper()])

    yield vars(dist)["HashStore"](), setting("rank", rank), setting("world_size", world_size)


class _StoredCollectives:
    """The kept results, in a queue for each step and signature of a collective."""

    def __init__(self, recorder: Recorder, files: list[tuple[int, str]]) -> None:
        self._recorder = recorder
        self._queues: dict[tuple[int, str], deque[_StoredResult]] = defaultdict(deque)
        self._latest: dict[str, _StoredResult] = {}  # by signature
        found = []
        for step, path in files:
            file = SnapshotReader(Path(path))
            found += [(entry, step, file) for entry in file.index[COLLECTIVES]]
        for entry, step, file in sorted(found, key=lambda each: each[0]["number"]):
            self._queues[step, entry["signature"]].append(_StoredResult(file, entry["tensors"]))

    def deliver(self, collective: CollectiveOutput, run: Callable[[], Any]) -> Any:
        """Run a collective on the fake group, and overwrite its results with the stored ones.

        Dry steps have no stored results of their own, and get the latest that fit.
        """
        returned = run()
        signature = collective.signature
        if queue := self._queues.get((self._recorder.step, signature)):
            self._latest[signature] = queue.popleft()
        if stored := self._latest.get(signature):
            for result, entry in zip(collective.results, stored.tensors, strict=False):
                stored.file.fill(result.tensor, entry)
        work = completed_work([result.tensor for result in collective.results])
        return (*returned[:-1], work) if isinstance(returned, tuple) else work
