"""Fingerprints for enlarge.py, related to each other as those of the real run are.

What the two real ranks share, all ranks share, and the rest is each rank's own. What the last real
step computed is new in every step, and what it took over from the step before is taken over.
Sketches stay linear, so the reduced gradient is the mean of the local ones.
"""

from collections import Counter, defaultdict

import numpy as np

from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.vocabulary import Kind, Role
from ranktrace._tracer.format.writing.writer import to_json

WEIGHTS = (Role.WEIGHT, Role.UPDATED_WEIGHT)


class Seed:
    """Rank 0 of the real run. Each distinct tensor has a row of `fingerprints`."""

    def __init__(self, folder):
        self.file, twin = (TraceFile(folder / f"rank{number}.h5") for number in (0, 1))
        self.records = defaultdict(list)
        steps = {}
        for record in self.file.records():
            steps[record.seq] = steps.get(record.link, record.step)  # an end goes with its call
            if record.kind != Kind.SNAPSHOT:  # they come by the clock, and their files are not made
                self.records[steps[record.seq]].append(record)
        self.step_count = last = max(self.records)
        self.step_ns = self.records[last][0].time_ns - self.records[last - 1][0].time_ns
        update = next(each for each in self.records[0] if each.kind == Kind.OPTIMIZER_STEP)
        self.rate = update.details["groups"][0]["lr"]

        theirs = {place: reading.tensors() for place, reading in _placed(twin)}
        self.readings = defaultdict(list)  # by step
        rows, self.tensors, twins, born, at = {}, [], [], [], {}
        for place, reading in _placed(self.file):
            step, tensors = place[0], reading.tensors()
            for name, tensor in tensors.items():
                if tensor.hash not in rows:
                    rows[tensor.hash] = len(rows)
                    self.tensors.append(tensor)
                    twins.append(theirs.get(place, {}).get(name, tensor).fingerprint)
                    born.append((*place, name))
                at[*place, name] = rows[tensor.hash]
            names = [(name, to_json(tensor.layout)) for name, tensor in tensors.items()]
            numbers = np.array([rows[tensor.hash] for tensor in tensors.values()])
            tiny = {i: rows[t.hash] for i, t in enumerate(tensors.values()) if t.tiny is not None}
            self.readings[step].append((reading, names, numbers, tiny, place in theirs))
        self.fingerprints = np.array([tensor.fingerprint for tensor in self.tensors])
        self.twins = np.array(twins)
        self.new = np.array([row for row, place in enumerate(born) if place[0] == last - 1])
        self.previous = np.array([at[last - 2, *born[row][1:]] for row in self.new])
        self.is_weight = np.array([born[row][1] in WEIGHTS for row in self.new])


def _placed(file):
    """Each reading with its step, its role, and how many of that role the step had before it."""
    steps, seen = {record.seq: record.step for record in file.records()}, Counter()
    for reading in file.readings():
        key = steps[reading.event], str(reading.role)
        yield (*key, seen[key]), reading
        seen[key] += 1


def side_of(number, ranks):
    """Neighbours stray from the mean in opposite directions."""
    return 0 if number == ranks - 1 and ranks % 2 else (-1) ** number


class Values:
    def __init__(self, seed, number, ranks):
        self.seed, self.number, self.side = seed, number, side_of(number, ranks)
        self.shared, self.paired, self.own = (
            np.random.default_rng(key) for key in ((0, 0), (1, number // 2), (2, number))
        )
        ours, theirs = seed.fingerprints["sketch"], seed.twins["sketch"]
        self.mean, self.spread = (ours + theirs) / 2, (ours - theirs) / 2
        self.is_own = seed.fingerprints["hash"] != seed.twins["hash"]
        self.rows = self._varied(np.arange(len(ours)), 1.0, 1.0)
        self.is_carried = seed.previous != seed.new
        self.moves = (ours[seed.new] - ours[seed.previous])[seed.is_weight]

    def renew(self):
        """Go on to the next step."""
        seed, before = self.seed, self.rows[self.seed.new]
        turn = self.shared.uniform(0.7, 1.3, 32) * self.shared.choice((-1, 1), 32)
        fresh = self._varied(seed.new, turn, self.shared.uniform(0.98, 1.02))
        weights = seed.is_weight
        fresh["sketch"][weights] = before["sketch"][weights] + turn * self.moves
        for field in ("norm", "max_abs"):
            creep = self.shared.uniform(1 - 1e-5, 1 + 1e-5, len(self.moves))
            fresh[field][weights] = before[field][weights] * creep
        self.rows[seed.previous[self.is_carried]] = before[self.is_carried]
        self.rows[seed.new] = fresh

    def readings(self, model):
        for reading, names, numbers, tiny, is_on_all in self.seed.readings[model]:
            if self.number and not is_on_all:  # what the root of a broadcast sends
                continue
            values = {index: self._tiny(row) for index, row in tiny.items()}
            yield reading, names, self.rows[numbers], values

    def _varied(self, numbers, turn, scale):
        rows, is_own = self.seed.fingerprints[numbers], self.is_own[numbers]
        stray = self.side * self.paired.uniform(0.7, 1.3, 32)
        rows["sketch"] = turn * (self.mean[numbers] + stray * self.spread[numbers])
        shared, own = (each.bit_generator.random_raw(len(rows)) for each in (self.shared, self.own))
        rows["hash"] = np.where(is_own, own, shared)
        factors = scale * np.where(is_own, self.own.uniform(0.98, 1.02, len(rows)), 1)
        rows["norm"] *= factors
        rows["max_abs"] *= factors
        return rows

    def _tiny(self, row):
        tensor = self.seed.tensors[row]
        if tensor.layout["dtype"] != "float32" or not tensor.norm:
            return tensor.tiny
        factor = float(self.rows["norm"][row]) / tensor.norm
        return (np.frombuffer(tensor.tiny, np.float32) * factor).tobytes()
