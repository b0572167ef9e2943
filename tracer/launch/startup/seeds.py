"""Makes unseeded randomness repeatable in a replay, yet different in every process and every run.

Where Python, NumPy or torch would ask the operating system for a seed, they get one that is derived
from the launch's *entropy* (a random string in its trace) and the process's key. Seeds that the
script sets are left alone, and so are `os.urandom`, `secrets` and `uuid`. Deriving seeds, rather
than logging them, also covers processes that record nothing, such as DataLoader workers and the
parent of mp.spawn.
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

_PYTHON_SEED_BITS = 256
_HASH_SEED_BITS = 31  # PYTHONHASHSEED must fit into 32 bits, also after 1 is added


def restart_with_known_hash_seed(entropy: str, key: str, changes: dict[str, str]) -> None:
    """Replace this process with the same command under a derived PYTHONHASHSEED.

    Python salts string hashes before any of our code runs, so only a restart can fix the salt.
    `changes` are further environment variables to set. The function returns if the user has chosen
    a hash seed, or if a restart is not possible.
    """
    if os.environ.get("PYTHONHASHSEED", "random") not in ("", "random"):
        return
    try:
        if not sys.orig_argv or not os.path.samefile("/proc/self/exe", sys.executable):
            return  # Python is embedded in another program
        environment = _initial_environment()
        for name, value in changes.items():
            environment[name.encode()] = os.fsencode(value)
        hash_seed = _derive_seed(entropy, key, "hash", _HASH_SEED_BITS) + 1  # 0 turns salting off
        environment[b"PYTHONHASHSEED"] = b"%d" % hash_seed
        environment[variables.RESTARTED.encode()] = key.encode()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    except OSError:
        return


def _initial_environment() -> dict[bytes, bytes]:
    """Return the environment as it was before Python changed it to coerce the locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = file.read().split(b"\0")
    environment = {}
    for entry in entries:
        name, _, value = entry.partition(b"=")
        if name:
            environment[name] = value
    return environment


class SeedSource:
    """Hands out this process's derived seeds, and patches `random` and NumPy to use them.

    The recorder draws torch's seeds from the same object.
    """

    def __init__(self, entropy: str, process_key: ProcessKey) -> None:
        self._process_key = process_key
        self._entropy = entropy
        self._counters: dict[str, Iterator[int]] = {}  # by stream
        when_imported("random", self._patch_python)
        when_imported("numpy.random.bit_generator", self._patch_numpy)

    def draw(self, stream: str, bits: int) -> int:
        """Return the next seed of the named stream, as a number of `bits` bits."""
        count = next(self._counters.setdefault(stream, itertools.count(1)))  # safe between threads
        return _derive_seed(self._entropy, self._process_key.key, f"{stream}/{count}", bits)

    def _patch_python(self, random: ModuleType) -> None:
        original = random.Random.seed

        @functools.wraps(original)
        def seed(generator: Any, a: Any = None, version: int = 2) -> None:
            if a is None:
                package = _calling_package()
                # The standard library's own generators, such as tempfile's, stay unpredictable.
                if package not in sys.stdlib_module_names:
                    a = self.draw(f"random/{package}", _PYTHON_SEED_BITS)
            original(generator, a, version)

        def seed_global() -> None:
            random.seed(self.draw("random", _PYTHON_SEED_BITS))

        random.Random.seed = seed
        # `random.seed` is a bound method of the global generator, so it has to be bound again.
        vars(random)["seed"] = random.seed.__self__.seed
        seed_global()
        os.register_at_fork(after_in_child=seed_global)  # as `random` itself does

    def _patch_numpy(self, bit_generator: ModuleType) -> None:
        def randbits(bits: int) -> int:
            return self.draw(f"numpy/{_calling_package()}", bits)

        vars(bit_generator)["randbits"] = randbits


def _derive_seed(entropy: str, key: str, stream: str, bits: int) -> int:
    message = f"{entropy}/{key}/{stream}".encode(errors="replace")
    digest = hashlib.shake_128(message).digest(bits // 8 + 1)
    return int.from_bytes(digest, "little") % (1 << bits)


def _calling_package() -> str:
    """Return the top-level package that called one of our patched functions.

    Each package has its own stream of seeds, so that its draws do not shift another package's.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    if frame is None:
        return ""
    return str(frame.f_globals.get("__name__")).partition(".")[0]
