"""Runs capsules quickly, takes them apart, and puts them together again with a good seal."""

import json
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import h5py

from ranktrace._replay.capsule.run.messages import CapsuleAnswer, decode_message
from ranktrace._replay.capsule.run.supervisor import SECONDS_PER_OP
from ranktrace._replay.render.capsule import capsule_lines
from ranktrace._tracer.format.capsule_file import write_capsule
from tests.commands import PROGRAMS, ROOT, environment

SAMPLE = ROOT / "traces" / "sample-capsule-v1.h5"
ORDINARY = (
    "gpt2",
    "gpt2_in_bfloat16",
    "batchnorm",
    "fused",
    "checkpointing",
    "lstm",
    "misaligned",
    "validation",
)
HEALTHY = (
    *ORDINARY,
    "aliasing",
    "foreign_ops",
    "dataset_in_memory",
    "compiled_without_fusing",
    "as_if_on_a_gpu",
)
ALONE = (
    *HEALTHY,
    "unusual_settings",
    "cancelling",
    "saturating",
    "underflowing",
    "not_a_number",
    "overflowing_under_a_scaler",
    "crashing",
)
ON_RANKS = ("ddp", "ddp_bucket_views", "fsdp2", "not_awaited", "spoilt_ddp", "spoilt_fsdp2")


@contextmanager
def capsule_server(folder):
    """Yields what is like `run_capsule`, in a hundredth of the time."""
    with subprocess.Popen(
        [sys.executable, PROGRAMS / "capsule_server.py"],
        cwd=folder,
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def run_capsule(path, *, device=None, precision=False, seconds_per_op=SECONDS_PER_OP):
            request = json.dumps([str(path), device, precision, seconds_per_op])
            print(request, file=server.stdin, flush=True)
            return decode_message(server.stdout.readline(), CapsuleAnswer).require_result()

        yield run_capsule


def parts_of(path):
    with h5py.File(path) as file:
        index, data = (bytearray(file[name][:]) for name in ("index", "data"))
        return SimpleNamespace(
            index=json.loads(index), fingerprints=file["fingerprints"][:], data=data
        )


@contextmanager
def crafting(source, target):
    parts = parts_of(source)
    yield parts
    write_capsule(target, json.dumps(parts.index).encode(), parts.fingerprints, [parts.data])


def entries(index, kind, name=""):
    found = (entry for entry in index["entries"] if entry["kind"] == kind)
    return [entry for entry in found if name in entry.get("name", "")]


def line_marked(word, script=PROGRAMS / "taped.py"):
    lines = enumerate(script.read_text().splitlines(), start=1)
    (number,) = (number for number, line in lines if line.endswith(f"  # {word}"))
    return number


def text_of(result):
    return " ".join(" ".join(line.plain for line in capsule_lines(result)).split())
