"""Gives `trace replay` damaged and crafted capsules: `python -m tests.stress.capsules --cases N`.

Each must end in a right answer, or in one clear line and exit status 2, without a look at any other
file. A case follows from its seed alone, so `--first SEED --cases 1` repeats it.
"""

import argparse
import contextlib
import copy
import io
import json
import os
import random
import re
import shutil
import sys
import tempfile
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import h5py
import numpy as np

from ranktrace._cli.main import main as trace_main
from ranktrace._replay.capsule.index import DTYPES
from ranktrace._tracer.format.capsule_file import seal
from tests.replay.capsule.support import SAMPLE, capsule_server, crafting, entries

# What a damage allows, besides a refusal.
NOTHING_ELSE, THE_SAME_ANSWER, ANY_ANSWER = range(3)

PATIENCE_SECONDS = 2
STRUCTURES = slice(512, 1400)  # the bytes that libhdf5 parses
# As sizes they are small or impossible. Gigabytes that the machine has would really be filled.
NUMBERS = (-(2**63), -1, 0, 1, 2, 3, 7, 64, 1000, 2**16, 2**40, 2**40 + 2**31, 2**63 - 1, 2**64)
ODDITIES = (
    *NUMBERS,
    *(None, True, 0.5, 1e308, float("nan"), "", "\x1b[2J\n", "\ud800", "../secret", "x" * 5000),
    *([], {}, [[]], [None], [2**40], {"view": 0}, {"view": -1}, {"device": "meta"}),
    *({"constant": "complex64"}, {"bits": "7ff0000000000000"}, {"complex": [0.0, 1.0]}),
)
# The signs of a hang, or of a mistake of ours, in a refusal.
UNCLEAR = re.compile(r"SIGALRM|PYTHONDEVMODE|failed: |ended in (?!RuntimeError|MemoryError)")


def cut_short(chance, path, _decoy):
    os.truncate(path, chance.randrange(chance.choice([600, path.stat().st_size])))
    return NOTHING_ELSE


def flip_bits(chance, path, _decoy):
    data = bytearray(path.read_bytes())
    for at in chance.sample(range(chance.choice([40, 1400, len(data)])), chance.randint(1, 4)):
        data[at] ^= 1 << chance.randrange(8)
    path.write_bytes(data)
    return NOTHING_ELSE


def zero_a_page(chance, path, _decoy):
    data, size = bytearray(path.read_bytes()), chance.choice([512, 4096])
    page = slice(start := chance.randrange(0, len(data), size), start + size)
    was_empty, data[page] = not any(data[page]), bytes(len(data[page]))
    path.write_bytes(data)
    return THE_SAME_ANSWER if was_empty else NOTHING_ELSE


def spoil_hdf5_and_seal(chance, path, _decoy):
    data = bytearray(path.read_bytes())
    with h5py.File(path) as file:
        first_data = min(each.id.get_offset() for each in file.values())
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(STRUCTURES.start, min(STRUCTURES.stop, first_data))
        data[at] = chance.randrange(256)
    path.write_bytes(data)
    seal(path)
    return THE_SAME_ANSWER


def replace_a_dataset(chance, path, decoy):
    with h5py.File(path, "r+") as file:
        values = file[name := chance.choice(sorted(file))][:]
        file.move(name, "moved")
        alike = {"shape": values.shape, "dtype": values.dtype}
        virtual = h5py.VirtualLayout(**alike)
        virtual[:] = h5py.VirtualSource(str(decoy), name, **alike)
        create = partial(file.create_dataset, name)
        tricks = [
            lambda: None,
            partial(file.create_group, name),
            partial(file.__setitem__, name, values.dtype),
            partial(file.__setitem__, name, h5py.ExternalLink(str(decoy), name)),
            partial(file.__setitem__, name, h5py.SoftLink("/moved")),
            partial(file.__setitem__, name, h5py.SoftLink(f"/{name}")),
            partial(file.create_virtual_dataset, name, virtual),
            partial(create, **alike, external=[(str(decoy), 0, values.nbytes)]),
            partial(create, **alike, compression=32015, allow_unknown_filter=True),  # a plugin's
            partial(create, data=values, compression=chance.choice(["gzip", "lzf"])),
            partial(create, data=values, chunks=(1,) if len(values) < 100 else True),
            partial(create, **alike),  # never written
            partial(create, (1 << chance.randrange(20, 50),), values.dtype),
            partial(create, data=values[None]),
            partial(create, data=values[0]),
            partial(create, data=h5py.Empty(values.dtype)),
            partial(create, data=np.zeros(len(values), chance.choice(["i1", "f8", "S4", "u1,u1"]))),
            partial(create, data=["text"]),
        ]
        chance.choice(tricks)()
    seal(path)
    return NOTHING_ELSE


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places_in(item)


def spoil_the_index(chance, path, _decoy):
    with crafting(path, path) as parts:
        for _ in range(chance.randint(1, 2)):
            # By its top key first, or the few small parts would never be hit.
            top = chance.choice([*parts.index, *["entries"] * 6])
            inside = parts.index.get(top)
            inner = list(places_in(inside)) if isinstance(inside, dict | list) else []
            holder, key = chance.choice([(parts.index, top), *inner])
            if chance.random() < 0.2:
                del holder[key]
            else:
                is_number = type(holder[key]) is int and chance.random() < 0.7
                holder[key] = copy.deepcopy(chance.choice(NUMBERS if is_number else ODDITIES))
    return ANY_ANSWER


def reshape_a_view(chance, path, _decoy):
    """Mostly so that it stays inside its storage, and gets as far as a kernel."""
    with crafting(path, path) as parts:
        view = chance.choice(parts.index["views"])
        storage = parts.index["storages"][view[0]]
        storage[1] *= 16
        match chance.randrange(5):
            case 0:
                view[1] = chance.choice(list(DTYPES))
            case 1:
                view[3] = [chance.choice([0, 1, size // 2, size + 1]) for size in view[3]]
            case 2:
                view[4] = [chance.choice([0, 1, stride]) for stride in view[4]]
            case 3:
                view[3:] = [chance.choice(NUMBERS[2:-2]), *view[3]], [0, *view[4]]
            case 4:
                storage[1:] = chance.choice(NUMBERS[8:-1]), chance.randrange(64)
    return ANY_ANSWER


def rewire_the_tape(chance, path, _decoy):
    with crafting(path, path) as parts:
        tape = parts.index["entries"]
        op, other = chance.choices(entries(parts.index, "op"), k=2)
        match chance.randrange(5):
            case 0:
                key = chance.choice(["name", "args", "kwargs", "outputs", "generator"])
                op |= {key: other[key]} if key in other else {"raised": True}
            case 1:
                holder, key = chance.choice([at for at in places_in(tape) if at[1] == "view"])
                holder[key] = chance.randrange(len(parts.index["views"]))
            case 2:
                tape.insert(chance.randrange(len(tape)), tape.pop(chance.randrange(len(tape))))
            case 3:
                op["raised"] = True
                ending = {"type": "Error", "message": "", "site": 0, "by": tape.index(op)}
                parts.index["exception"] = ending
            case 4:
                load = chance.choice(entries(parts.index, "load"))
                start, size = load["blob"][:2]
                parts.data[start : start + size] = b"\xff" * size  # NaN, or -1
                load["by"] = chance.choice([None, tape.index(op)])
                for mark in entries(parts.index, "mark"):
                    mark["spoilt"] = True
    return ANY_ANSWER


def spoil_the_values(chance, path, _decoy):
    with crafting(path, path) as parts:
        data = np.frombuffer(parts.data, "u1") if chance.random() < 0.5 else parts.fingerprints
        data, count = data.view("u1"), chance.choice([1, 160, 2000])
        stretch = data[(start := chance.randrange(len(data))) : start + count]
        stretch[:] = list(chance.choice([chance.randbytes(count), b"\xff" * count]))[: len(stretch)]
    return ANY_ANSWER


DAMAGES = (
    *(cut_short, flip_bits, zero_a_page, spoil_hdf5_and_seal, replace_a_dataset),
    *(spoil_the_index, spoil_the_index, reshape_a_view, rewire_the_tape, spoil_the_values),
)


@contextlib.contextmanager
def watched_file(path):
    """Yields a list that grows whenever anyone opens `path` to read."""
    openings, is_over = [], threading.Event()

    def watch():
        while True:
            with open(path, "wb"):  # returns once there is a reader, who waits for it to close
                if is_over.is_set():
                    return
                openings.append(path)

    os.mkfifo(path)
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield openings
    finally:
        is_over.set()
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)):
            watcher.join()


def replay(run_capsule, path, *options):
    """Status, stdout and stderr of the command, whose capsule runs in a fork of the server."""
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    with (
        mock.patch(
            "ranktrace._replay.api.run_capsule",
            partial(run_capsule, seconds_per_op=PATIENCE_SECONDS),
        ),
        mock.patch.multiple(sys, stdout=streams[0], stderr=streams[1]),
        mock.patch("sys.argv", ["trace", "replay", str(path), *options]),
    ):
        try:
            trace_main()
        except SystemExit as ending:
            status = ending.code or 0
    return status, *(stream.buffer.getvalue().decode() for stream in streams)


def judge(outcome, allowed, is_json, intact):
    """What happened, in a word or two. Fails if it must not have."""
    status, out, err = outcome
    assert status in (0, 1, 2), status
    assert "\x1b" not in out + err, "an escape sequence got through"
    if status == 2:
        assert (out, err.count("\n"), err[:7]) == ("", 1, "trace: "), out + err
        assert len(err) < 1000, err[:1000]
        assert not UNCLEAR.search(err), err
        return "stopped" if re.search("crashed with|took far longer", err) else "refused"
    assert allowed != NOTHING_ELSE, "it was not refused"
    assert not err, err
    if allowed == THE_SAME_ANSWER:
        assert (status, timeless(out)) == (intact[0], timeless(intact[1])), out
    if is_json:
        answer = json.loads(out, parse_constant=lambda name: 1 / 0)
        assert answer["exact"] == (status == 0), out
        assert not answer["exact"] or not answer["compared"]["differing"], out
    return "exact" if status == 0 else "not exact"


def timeless(text):
    return re.sub(r"in [0-9.]+ s,", "", " ".join(text.split()))


def fuzz(run_capsule, source, folder, seeds):
    """Returns how often each outcome came, and what went wrong for which seed."""
    path, tally, failures, intact = folder / "step.h5", Counter(), {}, {}
    with watched_file(decoy := folder / "secret.h5") as openings:
        for seed in seeds:
            chance, damage = random.Random(seed), DAMAGES[seed % len(DAMAGES)]
            is_json, is_shadowed = chance.random() < 0.5, chance.random() < 0.5
            options = (*["--format=json"] * is_json, *["--precision"] * is_shadowed)
            shutil.copy(source, path)
            if options not in intact:
                intact[options] = replay(run_capsule, path, *options)
            allowed = damage(chance, path, decoy)
            openings.clear()
            outcome = replay(run_capsule, path, *options)
            try:
                assert not openings, "it opened another file"
                tally[judge(outcome, allowed, is_json, intact[options])] += 1
            except AssertionError as error:
                failures[seed] = f"{damage.__name__} {' '.join(options)}: {error}"
    return tally, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capsule", nargs="?", type=Path, default=SAMPLE, help="the one to damage")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    asked = parser.parse_args()
    seeds = range(asked.first, asked.first + asked.cases)
    with tempfile.TemporaryDirectory() as folder, capsule_server(folder) as run_capsule:
        tally, failures = fuzz(run_capsule, asked.capsule, Path(folder), seeds)
    for seed, failure in failures.items():
        print(f"seed {seed}, {failure.strip()}")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common())
    print(f"{asked.cases} capsules: {counts}; {len(failures)} wrong")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
