"""Fabricated runs of many ranks, in several layouts and with several faults."""

import functools
import random
from dataclasses import dataclass, field

import h5py
import numpy as np

from ranktrace._tracer.format.schema import DROPPED
from tests import fabricate
from tests.fabricate import MODEL

RANKS, STEPS = 12, 9
LAYOUTS = ("ddp", "buffers", "grid", "by hand", "partly by hand", "shards", "no optimizer")
FAULTS = (
    *("weight", "gradient", "result", "buffer", "rate", "first weight", "unsynchronised"),
    *("skipped update", "other collective", "no collective", "fewer steps", "killed", "gap"),
)

noise = functools.cache(fabricate.noise)


@dataclass
class ManyRanks:
    """A program for `fabricate`. `faults` has the step and the ranks of each."""

    layout: str = "ddp"
    faults: dict = field(default_factory=dict)
    chance: int = 0  # decides what comes by the clock
    ranks: int = RANKS

    def __call__(self, rank):
        self.random = random.Random(f"{self.chance} {rank.number}")
        deliver = self._delay_readings(rank)
        self._set_up(rank)
        for step in range(STEPS):
            if self._has_fault("killed", rank, step) or self._has_fault("fewer steps", rank, step):
                rank.exits = not self._has_fault("killed", rank, step)
                break
            self._train(rank, step)
        deliver()

    def _has_fault(self, fault, rank, step, *, lasting=False):
        start, ranks = self.faults.get(fault, (0, ()))
        return rank.number in ranks and (step >= start if lasting else step == start)

    def _delay_readings(self, rank):
        """Write readings some time after their calls, as the recorder does for a GPU."""
        add, waiting = rank.writer.add_reading, []

        def delay(*reading):
            waiting.append(reading)
            while waiting and self.random.random() < 0.4:
                add(*waiting.pop(0))

        def deliver():
            rank.writer.add_reading = add
            for reading in waiting:
                add(*reading)

        rank.writer.add_reading = delay
        return deliver

    def _set_up(self, rank):
        self.partners, self.label, self.shard = rank.world, "0", 0
        if self.layout == "grid":
            row, self.shard = divmod(rank.number, 2)
            self.partners, self.label = rank.world[self.shard :: 2], f"column{self.shard}"
            for label, ranks in (
                (self.label, self.partners),
                (f"row{row}", [2 * row, 2 * row + 1]),
            ):
                rank.writer.add_note(f"group:{label}", {"ranks": ranks, "backend": "gloo"})
        rank.event("model", MODEL, statistics=["mean"])
        rank._has_model = True
        if self.layout in ("ddp", "buffers", "grid", "no optimizer"):
            rank.replicas = self.partners
            rank.event("ddp_wrap", "DDP", 5, ranks=self.partners)
        own = {"shards": rank.weights, "partly by hand": ["first.weight"]}.get(self.layout, ())
        self.seeds = {n: (n, self.shard, rank.number if n in own else -1) for n in rank.weights}
        rank.weights = {name: noise(*seed) for name, seed in self.seeds.items()}
        rank.weights = self._corrupted("first weight", rank, None, rank.weights)
        if self.layout == "shards":
            add = rank.writer.add_reading

            def add_shard(event, role, layouts, *rest):
                place = f',"whole_shape":[{64 * self.ranks}],"start":{64 * rank.number}}}'
                sharded = [(n, at[:-1] + place if "weight" in n else at) for n, at in layouts]
                add(event, role, sharded, *rest)

            rank.writer.add_reading = add_shard

    def _corrupted(self, fault, rank, step, tensors, **options):
        """Return the tensors, with one element of the last changed if this rank has the fault."""
        if step is None:
            step = self.faults.get(fault, [0])[0]
        if not self._has_fault(fault, rank, step, **options):
            return tensors
        name = list(tensors)[-1]
        return tensors | {name: tensors[name] + np.eye(64, dtype="f4")[7] * (8 + rank.number % 2)}

    def _train(self, rank, step):
        if self.random.random() < 0.2:
            rank.event("warning", "UserWarning", message="slow")
        if self._has_fault("gap", rank, step):
            rank.event("gap", cause="a probe failed")
        rank.weights = self._corrupted("weight", rank, step, rank.weights)
        with rank.call("forward", MODEL, 10) as call:
            call.read("weight", rank.weights, MODEL, rank.replicas)
            call.read("input", {"0": noise("batch", step, rank.number)})
            if self.layout == "buffers":
                own = {name: noise(name, step, rank.number) for name in ("mean", "cache")}
                buffers = own | {"mask": noise("mask")}
                call.read(
                    "buffer", self._corrupted("buffer", rank, step, buffers, lasting=True), MODEL
                )
            if self.layout == "grid":
                row = rank.number // 2
                rank.collective("all_gather", 10, None, noise(step, row), group=f"row{row}")
        self._backward(rank, step)
        if self.layout == "no optimizer":
            rank.weights = {n: w - 0.1 * rank.gradients[n] for n, w in rank.weights.items()}
        elif not self._has_fault("skipped update", rank, step):
            rank.update(lr=0.2 if self._has_fault("rate", rank, step, lasting=True) else 0.1)
        else:
            with rank.call("scaler_step", "GradScaler", 12):
                pass
        self._log(rank, step)

    def _backward(self, rank, step):
        local = {name: noise(name, step, rank.number) for name in rank.weights}
        means = {n: np.mean([noise(n, step, r) for r in self.partners], 0) for n in local}
        is_alone = self._has_fault("unsynchronised", rank, step, lasting=True)
        reduced = {n: local[n] if is_alone or self.seeds[n][-1] >= 0 else means[n] for n in local}
        rank.gradients = self._corrupted("gradient", rank, step, reduced)
        with rank.call("backward", line=11) as call:
            call.read("local_gradient", local, MODEL, rank.replicas)
            bucket = rank.begin("collective", "all_reduce", 11, group=self.label, op="sum")
            if is_early := self.random.random() < 0.5:
                rank.end(bucket, "collective")
            call.read("gradient", rank.gradients, MODEL, rank.replicas)
        if not is_early:
            rank.end(bucket, "collective")

    def _log(self, rank, step):
        if self._has_fault("no collective", rank, step, lasting=True):
            return
        total = np.sum([noise("metric", step, number) for number in rank.world], axis=0)
        received = self._corrupted("result", rank, step, {"0": total})["0"]
        operation = "broadcast" if self._has_fault("other collective", rank, step) else "all_reduce"
        rank.collective(operation, 13, noise("metric", step, rank.number), received)


def drop_detail(path, first_event, last_event):
    """Drop the tensors of the readings of these events, as `--max-size` does."""
    with h5py.File(path, "r+") as file:
        readings, tensors = file["readings"][:], file["tensors"][:]
        dropped = (first_event <= readings["event"]) & (readings["event"] <= last_event)
        for first, count in readings[dropped][["first", "count"]].tolist():
            tensors[first : first + count] = (0, 0, DROPPED, 0)
        file["tensors"][:] = tensors
