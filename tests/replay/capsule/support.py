"""Takes capsules apart, and puts them together with a good seal, as an attacker could."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import h5py

from replay.capsule.render import capsule_lines
from tests.commands import PROGRAMS, ROOT
from tracer.format.capsule import write_capsule

SAMPLE = ROOT / "traces" / "sample-capsule-v1.h5"
HEALTHY = (
    "gpt2",
    "gpt2_in_bfloat16",
    "batchnorm",
    "fused",
    "checkpointing",
    "lstm",
    "aliasing",
    "misaligned",
    "validation",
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


def line_marked(word):
    lines = enumerate((PROGRAMS / "taped.py").read_text().splitlines(), start=1)
    (number,) = (number for number, line in lines if line.endswith(f"  # {word}"))
    return number


def text_of(result):
    return " ".join(" ".join(line.plain for line in capsule_lines(result)).split())
