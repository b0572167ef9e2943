"""Writes traces with the product's own writer and no torch, so that a test takes milliseconds.

def program(rank):
    with rank.call("backward", line=12) as backward:
        backward.read("gradient", {"weight": [1.0, 2.0]})

run = fabricate(tmp_path, program, ranks=2)
"""

import functools
import hashlib
import json
import typing
from contextlib import contextmanager
from dataclasses import asdict, replace

import numpy as np

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.fingerprint import reference
from ranktrace._tracer.format.event_details import LayerCounts
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.run_folder import ProcessPlace
from ranktrace._tracer.format.vocabulary import KIND_SPECS, Kind, Note, Phase
from ranktrace._tracer.format.writing.writer import Writer, to_json

SCRIPT = "/project/train.py"
SOURCE = "".join(f"statement_{line}()\n" for line in range(1, 100))
MODEL = "Net"

# Where a healthy rank differs from the empty value of a key's type.
_USUAL_DETAILS = {
    Kind.MODEL: {"class": MODEL, "devices": ["cpu"]},
    Kind.FORWARD: {
        "class": MODEL,
        "training": True,
        "grad": True,
        "dropout": LayerCounts(0, 0),
        "norm": LayerCounts(0, 0),
    },
    Kind.OPTIMIZER_STEP: {"groups": [{"lr": 0.1}]},
    Kind.SCHEDULER_STEP: {"optimizer": "SGD"},
    Kind.SCALER_STEP: {"optimizer": "SGD"},
    Kind.COLLECTIVE: {"group": "0"},
    Kind.DDP_WRAP: {"model": MODEL, "broadcast_buffers": True},
    Kind.DDP_FORWARD: {"sync": True},
}


def complete_details(kind, phase, given):
    """Return the `given` details with all other keys that the kind's TypedDict requires."""
    if kind not in KIND_SPECS:  # as from a later release
        return given
    spec = KIND_SPECS[kind]
    declared = spec.outcome if phase == Phase.END else spec.details
    if not typing.is_typeddict(declared):
        return given
    usual = {} if phase == Phase.END else _USUAL_DETAILS.get(kind, {})
    return _empty_details(declared) | usual | given


@functools.cache
def _empty_details(declared):
    details = {}
    for key, value_type in typing.get_type_hints(declared).items():
        if key in declared.__required_keys__:
            may_be_none = type(None) in typing.get_args(value_type)
            details[key] = None if may_be_none else value_type()
    return details


def noise(*seed, size=64):
    """Values that depend on `seed` and nothing else."""
    digest = hashlib.sha256(repr(seed).encode()).digest()
    return np.random.default_rng(list(digest)).standard_normal(size).astype(np.float32)


class Call:
    """An event that was written. Tensors can be read at it, and a call's end gets `outcome`."""

    def __init__(self, rank, seq):
        self.rank, self.seq, self.outcome = rank, seq, {}

    def read(self, role, tensors, owner="", replicas=()):
        arrays = {name: np.asarray(values, np.float32) for name, values in tensors.items()}
        layouts = [(n, to_json({"dtype": "float32", "shape": a.shape})) for n, a in arrays.items()]
        rows = np.array([reference.fingerprint(array) for array in arrays.values()])
        declared = json.dumps(list(replicas)) if len(replicas) > 1 else ""
        if arrays:
            tiny = {at: a.tobytes() for at, a in enumerate(arrays.values()) if a.size <= 16}
            self.rank.writer.add_reading(self.seq, role, layouts, rows, owner, declared, tiny)


class FabricatedRank:
    """Single events, and with `forward`, `backward` and `update` a model that trains."""

    def __init__(self, folder, number, world_size):
        self.number, self.world = number, list(range(world_size))
        self.writer, self.time_ns, self._open = Writer(folder), 10**18, []
        self.weights = {name: noise(name) for name in ("first.weight", "second.weight")}
        self.gradients, self.replicas = {}, ()
        self.exits = True
        self._has_model = False

    def event(self, kind, subject="", line=None, phase=Phase.INSTANT, link=-1, **details):
        self.time_ns += 1_000_000
        seq = self.writer.add_event(
            kind,
            phase,
            time_ns=self.time_ns,
            parent=self._open[-1] if self._open else -1,
            link=link,
            subject=subject,
            details=to_json(complete_details(kind, phase, details)),
            stack=to_json([[SCRIPT, line, "<module>"]]) if line else "",
        )
        return Call(self, seq)

    def begin(self, kind, subject="", line=None, **details):
        """A call that encloses nothing, and that never returns unless `end` is called."""
        return self.event(kind, subject, line, Phase.BEGIN, **details)

    def end(self, call, kind):
        self.event(kind, phase=Phase.END, link=call.seq, **call.outcome)

    @contextmanager
    def call(self, kind, subject="", line=None, **details):
        call = self.begin(kind, subject, line, **details)
        is_parent = kind not in (Kind.COLLECTIVE, Kind.NO_SYNC)
        if is_parent:
            self._open.append(call.seq)
        yield call
        if is_parent:
            self._open.pop()
        self.end(call, kind)

    def collective(self, operation, line=None, sent=None, received=None, **details):
        size = {"dtype": "float32", "elements": 128 if sent is None else np.size(sent)}
        with self.call("collective", operation, line, **(size | details)) as call:
            call.read("sent", {} if sent is None else {"0": sent})
            call.read("received", {} if received is None else {"0": received})

    def declare(self):
        if not self._has_model:
            self._has_model = True
            self.event("model", MODEL)

    def wrap(self, line=5, **details):
        self.declare()
        self.replicas = self.world
        self.event("ddp_wrap", "DDP", line, ranks=self.world, **details)

    def forward(self, batch, line=10, ddp=None, **details):
        """`ddp` holds the details of the wrapper's forward, or is None if that is not called."""
        self.declare()
        with self.call("forward", MODEL, line, **details) as call:
            call.read("weight", self.weights, MODEL, self.replicas)
            call.read("input", {"0": noise("batch", batch)})
            if ddp is not None:
                self.event("ddp_forward", "DDP", line, **ddp)

    def local_gradients(self, batch, rank=None):
        rank = self.number if rank is None else rank
        return {name: noise("gradient", name, batch, rank) for name in self.weights}

    def backward(self, batch, line=11, averaged=(), loss=1.0):
        """`averaged` names the gradients that an all-reduce makes equal; True means all."""
        averaged = list(self.weights) if averaged is True else averaged
        with self.call("backward", line=line) as call:
            call.read("loss", {"0": loss})
            call.read("carried_gradient", self.gradients, MODEL, self.replicas)
            new = self.local_gradients(batch)
            self.gradients = {n: self.gradients.get(n, 0) + value for n, value in new.items()}
            call.read("local_gradient", self.gradients, MODEL, self.replicas)
            if averaged:
                self.collective("all_reduce", line, op="sum")
            everyones = [self.local_gradients(batch, rank) for rank in self.world]
            self.gradients |= {n: np.mean([g[n] for g in everyones], axis=0) for n in averaged}
            call.read("gradient", self.gradients, MODEL, self.replicas)

    def update(self, line=12, optimizer="SGD", lr=0.1, clear=True):
        with self.call("optimizer_step", optimizer, line, groups=[{"lr": lr}]) as call:
            call.read("applied_gradient", self.gradients, MODEL, self.replicas)
            self.weights |= {n: self.weights[n] - lr * g for n, g in self.gradients.items()}
            call.read("updated_weight", self.weights, MODEL, self.replicas)
        self.gradients = {} if clear else self.gradients

    def step(self, number, **update):
        """A healthy step, under DDP once `wrap` has been called."""
        self.forward((number, self.number), ddp={} if self.replicas else None)
        self.backward(number, averaged=bool(self.replicas) or ())
        self.update(**update)


def fabricate(folder, program, ranks=1, *, source=SOURCE, exit_status=0, attempt=0, **launched):
    """Call `program(rank)` for each rank, and return the finished run.

    `launched` are other fields of its `Launch`.
    """
    launch = Launch(
        id="launch",
        job="job",
        job_is_named=False,
        host="node",
        pid=1,
        started=1e9,
        command=["python", "train.py"],
        cwd="/project",
        environment={},
        entropy="0",
        exit_status=exit_status,
    )
    launch, run = replace(launch, **launched), folder / "run"
    run.mkdir(parents=True, exist_ok=True)
    for number in range(ranks):
        segments = folder / f"segments-{attempt}-{number}"
        rank = FabricatedRank(segments, number, ranks)
        identity = {"rank": number, "world_size": ranks, "from_process_group": True, "restarts": 0}
        notes = {
            Note.RANK: identity,
            Note.PROCESS: {"host": "node", "started": 1e9, "versions": {"torch": "2.13.0"}},
            Note.GROUP + "0": {"ranks": rank.world, "backend": "gloo"},
            Note.SOURCE + SCRIPT: {"text": source},
        }
        for key, value in notes.items():
            rank.writer.add_note(key, value)
        program(rank)
        if rank.exits:
            exit_event = rank.event("exit")
            exit_event.read("weight", rank.weights if rank._has_model else {}, MODEL, rank.replicas)
        rank.writer.commit()
        rank.writer.close()
        name = ProcessPlace(segments, number, attempt).finished_name
        compact(Tables(segments), run / name, {Note.LAUNCH: asdict(launch)})
    return open_run(run, attempt)


def healthy(rank, steps=4):
    """A program without a fault, under DDP if there are several ranks."""
    if len(rank.world) > 1:
        rank.wrap()
    for number in range(steps):
        rank.step(number)


def bypassed(rank, steps=4):
    """The forward pass goes past the wrapper."""
    rank.wrap()
    for number in range(steps):
        rank.forward((number, rank.number))
        rank.backward(number)
        rank.update()


def lines(finding):
    """Return the line numbers that a finding points at."""
    return [site.location.line for site in finding.sites]


def unfinished(folder):
    """Puts the segments of a fabricated run in its files' place, as if all had been killed."""
    for file in sorted((folder / "run").glob("rank*.h5")):
        number = file.stem.removeprefix("rank")
        (live := folder / "run/live/launch").mkdir(parents=True, exist_ok=True)
        (folder / f"segments-0-{number}").rename(live / f"node-{number}")
        file.unlink()
    return folder / "run"
