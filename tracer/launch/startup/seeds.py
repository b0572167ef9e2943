"""Makes unseeded randomness repeatable, yet different in every process and every run.

Where Python, NumPy or torch would ask the system for a seed, they get one derived from the
launch's own random number and the process's key. Seeds that the script sets are left alone,
and so are `os.urandom`, `secrets` and `uuid`. Deriving, rather than logging, also covers
processes that record nothing, such as DataLoader workers and the parent of mp.spawn.
"""

import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.launch.startup.process_keys import ProcessKey


def _derive(entropy: str, key: str, stream: str, bits: int) -> int:
    message = f"{entropy}/{key}/{stream}".encode(errors="replace")
    return int.from_bytes(hashlib.shake_128(message).digest(bits // 8 + 1), "little") % (1 << bits)


def restart_with_known_hash_seed(entropy: str, key: str, changes: dict[str, str]) -> None:
    """String hashes are salted before any Python runs, so start this interpreter again."""
    if os.environ.get("PYTHONHASHSEED", "random") not in ("", "random"):
        return
    try:
        if not sys.orig_argv or not os.path.samefile("/proc/self/exe", sys.executable):
            return  # embedded in another program
        with open("/proc/self/environ", "rb") as file:  # as it was before Python coerced the locale
            pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
        environment = {name: value for name, _, value in pairs if name}
        environment |= {name.encode(): os.fsencode(value) for name, value in changes.items()}
        environment[b"PYTHONHASHSEED"] = b"%d" % (_derive(entropy, key, "hash", 31) + 1)
        environment[variables.RESTARTED.encode()] = key.encode()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    except OSError:
        return


class SeedSource:
    def __init__(self, entropy: str, lineage: ProcessKey) -> None:
        self._lineage = lineage
        self._entropy = entropy
        self._drawn: dict[str, Iterator[int]] = {}
        when_imported("random", self._seed_python)
        when_imported("numpy.random.bit_generator", self._seed_numpy)

    def draw(self, stream: str, bits: int) -> int:
        count = next(self._drawn.setdefault(stream, itertools.count(1)))  # safe between threads
        return _derive(self._entropy, self._lineage.key, f"{stream}/{count}", bits)

    def _seed_python(self, random: ModuleType) -> None:
        original = random.Random.seed

        @functools.wraps(original)
        def seed(generator: Any, a: Any = None, version: int = 2) -> None:
            # The standard library's own generators, such as tempfile's, stay unpredictable.
            if a is None and (caller := _caller()) not in sys.stdlib_module_names:
                a = self.draw(f"random/{caller}", 256)
            original(generator, a, version)

        def seed_global() -> None:
            random.seed(self.draw("random", 256))

        random.Random.seed = seed
        vars(random)["seed"] = random.seed.__self__.seed
        seed_global()
        os.register_at_fork(after_in_child=seed_global)  # as `random` itself does

    def _seed_numpy(self, bit_generator: ModuleType) -> None:
        def randbits(bits: int) -> int:
            return self.draw(f"numpy/{_caller()}", bits)

        vars(bit_generator)["randbits"] = randbits


def _caller() -> str:
    """The package that wants a seed. Each has its own stream, so that none shifts another's."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    return "" if frame is None else str(frame.f_globals.get("__name__")).partition(".")[0]
