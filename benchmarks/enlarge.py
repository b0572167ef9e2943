"""A healthy run of any size, from a small real one: `python -m benchmarks.enlarge gpt 8 1000 DIR`.

workload.py is recorded on two ranks under DDP. The first node's ranks repeat its last step through
the recorder's own writer, with fresh values (enlarge_values.py) and their own order of completions.
The other ranks are variations of those (enlarge_columns.py), in files from the same finishing code.
"""

import argparse
import functools
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import enlarge_columns
from benchmarks.enlarge_values import Seed, Values, side_of
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import Kind, Note, Phase
from ranktrace._tracer.format.writing.writer import Writer, to_json

SEED_STEPS = 8  # the recorder notes more of the first five
RANKS_PER_NODE = 8
WORKLOAD = Path(__file__).with_name("workload.py")


def enlarged(cache, kind, ranks, steps, flip=None, seed=None):
    """The run's folder below `cache`, where it is made if need be. `seed` is a recording to use.

    `flip` is a rank and a step, before whose forward pass one element of a weight changes.
    """
    cache, flip = Path(cache).absolute(), flip and enlarge_columns.Flip(*flip)
    if ranks < 2 or steps < SEED_STEPS:
        raise ValueError(f"a run needs at least 2 ranks and {SEED_STEPS} steps")
    if flip and not (0 <= flip.rank < ranks and 0 < flip.step < steps):
        raise ValueError("a flip needs one of the ranks, and one of the steps after the first")
    planted = f"-flip-{flip.rank}-{flip.step}" if flip else ""
    run = cache / f"{kind}-{ranks}x{steps}{planted}"
    if run.exists():
        return run
    seed = seed or recorded_seed(cache, kind)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch, Executor() as executor:
        draft = Path(scratch, "run")
        if flip:
            healthy = enlarged(cache, kind, ranks, steps, seed=seed)
            shutil.copytree(healthy, draft, copy_function=os.link)
            enlarge_columns.flip(draft / f"rank{flip.rank}.h5", flip.step)
        else:
            draft.mkdir()
            first, rest = range(ranks)[:RANKS_PER_NODE], range(ranks)[RANKS_PER_NODE:]
            for write, numbers in ((write_rank, first), (write_sibling, rest)):
                work = functools.partial(write, seed, draft, ranks, steps)
                seconds = len(numbers) * steps / 1000
                list(executor.map(work, numbers, label=f"writing {run.name}", seconds=seconds))
        draft.rename(run)
    return run


def recorded_seed(cache, kind):
    seed = cache / f"{kind}-seed"
    if not (seed / "rank1.h5").exists():
        record = [sys.executable, "-m", "ranktrace", "record", "--force", "-o", seed, "-n", "2"]
        training = [WORKLOAD, kind, "--ddp", "--steps", str(SEED_STEPS)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([*record, *training], env=environment, stdout=sys.stderr, check=True)
    return seed


def write_rank(seed_folder, run, ranks, steps, number):
    seed, segments = read_seed(seed_folder), run.with_name(f"segments-{number}")
    rank = _Rank(seed, Writer(segments), number, ranks, steps)
    values = Values(seed, number, ranks)
    for step in range(steps + 1):
        model = seed.step_count if step == steps else min(step, seed.step_count - 1)
        if model < step < steps:
            values.renew()
        rank.write_step(step, model, values.readings(model))
    rank.writer.commit()
    rank.writer.close()
    compact(Tables(segments), run / f"rank{number}.h5", notes_of(seed, number, ranks, steps))
    shutil.rmtree(segments)


def write_sibling(seed_folder, run, ranks, steps, number):
    pair, target = (run / "rank2.h5", run / "rank3.h5"), run / f"rank{number}.h5"
    notes = notes_of(read_seed(seed_folder), number, ranks, steps)
    enlarge_columns.write_sibling(pair, target, number, side_of(number, ranks), notes)


def notes_of(seed, number, ranks, steps):
    file, (node, local) = seed.file, divmod(number, RANKS_PER_NODE)
    place = {"RANK": str(number), "LOCAL_RANK": str(local), "WORLD_SIZE": str(ranks)}
    process, host = file.note(Note.PROCESS), {"host": f"node{node}"}
    own = {"pid": 1000 + local, "environment": process["environment"] | place}
    notes = {
        Note.PROCESS: process | host | own,
        Note.RANK: file.note(Note.RANK) | {"rank": number, "world_size": ranks},
        Note.LAUNCH: file.note(Note.LAUNCH) | host | {"id": f"launch{node}"},
        Note.ALIVE: file.note(Note.ALIVE) + (steps - seed.step_count) * seed.step_ns / 1e9,
        Note.DROPPED: {},
    }
    for prefix, changes in ((Note.GROUP, {"ranks": list(range(ranks))}), (Note.SOURCE, {})):
        names = (prefix + name for name in file.named_notes(prefix))
        notes |= {name: file.note(name) | changes for name in names}
    return notes


read_seed = functools.cache(Seed)


class _Rank:
    def __init__(self, seed, writer, number, ranks, steps):
        self.seed, self.writer, self.number, self.steps = seed, writer, number, steps
        self.world = list(range(ranks))
        self.replicas = to_json(self.world)
        self.random = random.Random(number)
        self.seqs, self.texts, self.time_ns = {NO_EVENT: NO_EVENT}, {}, 0

    def write_step(self, step, model, readings):
        """`model` is the seed's step that it repeats."""
        delay_ns = (step - model) * self.seed.step_ns
        for record in self._with_late_completions(self.seed.records[model]):
            jitter = self.random.getrandbits(14)
            self.time_ns = max(self.time_ns + 1, record.time_ns + delay_ns + jitter)
            if record.seq not in self.texts:
                self.texts[record.seq] = to_json(record.details), to_json(record.stack)
            details, stack = self.texts[record.seq]
            if changes := self._changes(record, step, model):
                details = to_json(
                    {k: v for k, v in (record.details | changes).items() if v is not ...}
                )
            self.seqs[record.seq] = self.writer.add_event(
                record.kind,
                record.phase,
                time_ns=self.time_ns,
                step=step,
                thread=record.thread,
                parent=self.seqs.get(record.parent, NO_EVENT),
                link=self.seqs[record.link],
                subject=record.subject,
                details=details if record.details else "",
                stack=stack if record.stack else "",
            )
        for reading, names, fingerprints, tiny in readings:
            replicas = self.replicas if reading.replicas else ""
            event = self.seqs[reading.event]
            self.writer.add_reading(
                event, reading.role, names, fingerprints, reading.owner, replicas, tiny
            )
        if step % 8 == 0:
            self.writer.commit()

    def _with_late_completions(self, records):
        """A collective is seen to be done sooner or later, so ranks number their events apart."""

        def place(record):
            is_completion = record.kind == Kind.COLLECTIVE and record.phase == Phase.END
            if not is_completion:
                return record.seq
            return self.random.uniform(record.link + 0.5, record.seq + 1.5)

        return sorted(records, key=place)

    def _changes(self, record, step, model):
        """To the details, for the size of the run. `...` removes one."""
        details = record.details
        if not details:
            return None
        if record.kind == Kind.OPTIMIZER_STEP and "groups" in details:
            return {"groups": [each | {"lr": self._rate(step)} for each in details["groups"]]}
        if record.kind == Kind.SCHEDULER_STEP:
            if record.phase == Phase.BEGIN:
                return {"horizon": self.steps}
            return {"position": step, "lr": [self._rate(step)] * len(details["lr"])}
        if record.kind == Kind.BATCH and "indices" in details:
            size = details["samples"]
            block = range(step * size, (step + 1) * size)
            return {"indices": self.random.sample(block, size) if step == model else ...}
        if record.kind == Kind.LOADER_PASS:
            return dict.fromkeys(("length", "sampler_length"), self.steps * details["batch_size"])
        if record.kind == Kind.SEED and details["seed"]:
            return {"seed": details["seed"] + self.number}
        return {"ranks": self.world} if record.kind == Kind.DDP_WRAP else None

    def _rate(self, step):
        return self.seed.rate * (1 + math.cos(math.pi * step / self.steps)) / 2


if __name__ == "__main__":
    from benchmarks import enlarge  # by a name under which workers find it

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["mlp", "gpt"])
    parser.add_argument("ranks", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("cache", type=Path, help="the folder that keeps the runs")
    parser.add_argument("--flip", type=int, nargs=2, metavar=("RANK", "STEP"))
    args = parser.parse_args()
    print(enlarge.enlarged(args.cache, args.kind, args.ranks, args.steps, args.flip))
