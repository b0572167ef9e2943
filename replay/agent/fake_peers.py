"""Stands in for the other ranks: a process group that delivers the stored results."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from ranktrace._replay.agent.snapshot import Description, Snapshot
from ranktrace._replay.mailbox import ALONE, Mailbox
from ranktrace._tracer.format.settings import COLLECTIVES
from ranktrace._tracer.probes.collectives import stand_ins
from ranktrace._tracer.runtime.collectives.kept_results import CollectiveOutput
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.tensors import completed_work, fake_process_groups

_Stored = tuple[Snapshot, list[Description]]


def stand_in_for_peers(recorder: Recorder, mailbox: Mailbox) -> None:
    if (orders := mailbox.read(ALONE, 0)) is None:
        return

    def leave_if_other(rank: int) -> None:
        """A script that spawns its ranks itself has started them all."""
        if rank != orders["rank"]:
            os._exit(0)

    fake_process_groups(_meet_nobody, leave_if_other)
    stand_ins.append(_Feed(recorder, orders["files"]).deliver)


def _meet_nobody(
    url: str, rank: int = -1, world_size: int = -1, **_options: Any
) -> Iterator[tuple[Any, int, int]]:
    query = parse_qs(urlparse(url).query)

    def number(name: str, given: int | None) -> int:
        if given is not None and given >= 0:
            return given
        return int(query[name][0] if name in query else os.environ[name.upper()])

    yield vars(dist)["HashStore"](), number("rank", rank), number("world_size", world_size)


class _Feed:
    def __init__(self, recorder: Recorder, files: list[tuple[int, str]]) -> None:
        self._recorder = recorder
        self._queues: dict[tuple[int, str], deque[_Stored]] = defaultdict(deque)
        self._latest: dict[str, _Stored] = {}
        stores = [(step, Snapshot(Path(path))) for step, path in files]
        found = [(step, store, each) for step, store in stores for each in store.index[COLLECTIVES]]
        for step, store, entry in sorted(found, key=lambda each: each[2]["number"]):
            self._queues[step, entry["signature"]].append((store, entry["tensors"]))

    def deliver(self, exchange: CollectiveOutput, run: Callable[[], Any]) -> Any:
        """Dry steps have no results of their own, and get the latest that fit."""
        returned, signature = run(), exchange.signature
        if queue := self._queues.get((self._recorder.step, signature)):
            self._latest[signature] = queue.popleft()
        if signature in self._latest:
            store, described = self._latest[signature]
            for result, each in zip(exchange.results, described, strict=False):
                store.fill(result.tensor, each)
        work = completed_work([result.tensor for result in exchange.results])
        return (*returned[:-1], work) if isinstance(returned, tuple) else work
