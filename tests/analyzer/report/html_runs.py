"""Fabricated runs for the HTML report."""

import json
import re

import numpy as np

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.report.html.page import write_report
from ranktrace._tracer.fingerprint import reference
from ranktrace._tracer.format.writing.writer import to_json
from tests.fabricate import MODEL, fabricate, noise

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\"><!--"
FAULTY_STEP = 3
FORWARD_LINE = 20


def healthy(rank):
    rank.wrap()
    for step in range(4):
        rank.step(step)


def bypassing(rank):
    """Healthy at first. From FAULTY_STEP on it calls the module inside the wrapper."""
    rank.wrap()
    for step in range(FAULTY_STEP):
        rank.step(step)
    for step in range(FAULTY_STEP, 6):
        rank.forward((step, rank.number), line=FORWARD_LINE)
        rank.backward(step)
        rank.update()


def hostile(rank):
    rank.weights = {HOSTILE: noise("hostile"), "odd\u202e\x1b[31m\udcff": noise("odd")}
    rank.event(HOSTILE, HOSTILE, line=FORWARD_LINE)
    bypassing(rank)
    rank.event("gap", cause=HOSTILE)
    rank.event("exception", HOSTILE, line=FORWARD_LINE, message=HOSTILE)


def ineffective_no_sync(rank):
    rank.wrap()
    rank.forward(("first", rank.number), ddp={})
    with rank.call("no_sync", "DDP", line=14):
        rank.backward("first", line=15, averaged=True)
    rank.forward(("second", rank.number), line=16, ddp={})
    rank.backward("second", line=17, averaged=True)
    rank.update(line=18)


def crashing(rank):
    """Rank 1 raises in step 2, and rank 0 waits for it for ever."""
    rank.wrap()
    rank.step(0)
    rank.step(1)
    rank.exits = False
    if rank.number == 1:
        rank.event("exception", "IndexError", line=30, message="Target -1 is out of bounds.")
    else:
        rank.begin("collective", "all_reduce", line=31)


def hanging(rank):
    """Rank 1 is silent in step 1, and rank 0 waits for it."""
    rank.wrap()
    rank.step(0)
    rank.exits = False
    if rank.number == 0:
        rank.begin("collective", "all_reduce", line=31)


def replayed(op="aten.div.Tensor", match="exact", kind="non-finite"):
    """A kept replay of step 2, whose op 20 of 400 makes the first NaN."""

    def program(rank):
        rank.step(0)
        rank.step(1)
        for index in range(400):
            event = rank.event("op", op if index == 20 else f"aten.op{index}", 40, module="head")
            event.read("inner_input", {"0": [np.nan if index > 20 else 3.0]})
            event.read("inner_output", {"0": [np.nan if index >= 20 else 3.0]})
            if index == 20:
                where = {
                    "rank": 0,
                    "event": event.seq,
                    "locations": [{"file": "train.py", "line": 40}],
                }
        rank.step(2)
        fault = {"kind": kind, "op": op, "module": "head", "message": f"{op} makes NaN."}
        fault["inputs"] = [{"dtype": "float32", "shape": [1], "min": 0.0, "max": 0.0, "zeros": 1}]
        touch = {"op": op, "tensor": "head.bias", "part": "gradient", "action": "write"}
        fault["touches"] = [touch | where] * (kind == "touch")
        facts = {"step": 2, "method": "dry run", "match": match, "of": "first", "dry": [1, 1]}
        rank.writer.add_note("replay", facts | {"fault": fault | where})

    return program


def drifting(steps, losses=None):
    """A cheap program whose ranks never agree. `losses` sets some by rank and step."""
    names = ("first.weight", "second.weight")
    layouts = [(name, to_json({"dtype": "float32", "shape": [64]})) for name in names]
    pool = [np.array([reference.fingerprint(noise(n, i)) for n in names]) for i in range(101)]

    def program(rank):
        rank.wrap()
        rank.weights = {}
        replicas = json.dumps(rank.world) if len(rank.world) > 1 else ""
        for step in range(steps):
            loss = 1 + (step * 7 + rank.number) % 1009 / 1009
            with rank.call("backward", line=11) as backward:
                backward.read("loss", {"0": (losses or {}).get((rank.number, step), loss)})
                rank.collective("all_reduce", 11, op="sum")
            with rank.call("optimizer_step", "SGD", line=12) as update:
                for offset, role in enumerate(("applied_gradient", "updated_weight")):
                    rows = pool[(step + offset + rank.number % 4) % len(pool)]
                    rank.writer.add_reading(update.seq, role, layouts, rows, MODEL, replicas)

    return program


def report_of(folder, program, ranks=2, verdict=None, good=None, **options):
    run = fabricate(folder, program, ranks, **options)
    against = [fabricate(folder / "good", good, ranks)] if good else []
    write_report(run, verdict or check(run), folder / "report.html", against)
    return folder / "report.html"


def data_in(report):
    embedded = re.search(r'id="data">(.*?)</script>', report.read_text(), re.S)[1]
    return json.loads(embedded, parse_constant=lambda name: 1 / 0)
