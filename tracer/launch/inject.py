"""What every Python process of a recorded command does at start-up: wait for torch."""

import contextlib
import importlib
import os
import sys
from types import ModuleType

from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup import process_origin
from ranktrace._tracer.launch.startup.config_files import config_files
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.launch.startup.process_keys import (
    IMPORTED_TORCH,
    ProcessKey,
    claim_file,
    claim_new_key,
    try_claim,
)
from ranktrace._tracer.launch.startup.seeds import SeedSource, restart_with_known_hash_seed


def start() -> None:
    folder, entropy = os.environ.get(variables.FOLDER), os.environ.get(variables.ENTROPY)
    if not folder or not entropy:
        return
    if key := os.environ.pop(variables.RESTARTED, None):
        del os.environ["PYTHONHASHSEED"]  # or every child would share it
    else:
        _obey_guard()
        heirs = (
            each
            for each in process_origin.recorded_candidates()
            if try_claim(folder, each["entropy"], each["key"])
        )
        changes = process_origin.variables_of(heir) if (heir := next(heirs, None)) else {}
        os.environ.update(changes)
        key, entropy = (
            (heir["key"], heir["entropy"]) if heir else (claim_new_key(folder, entropy), entropy)
        )
        restart_with_known_hash_seed(entropy, key, changes)
    process_origin.capture(entropy, key)
    seeds = SeedSource(entropy, ProcessKey(key))
    if preload := os.environ.get(variables.PRELOAD):
        _run_script(preload)
    if inputs := os.environ.get(variables.INPUTS):
        importlib.import_module(inputs).install(variables.allowed)
    else:  # that replay asks who opens each file, and would take it to be us
        config_files.watch(folder, os.path.dirname(os.environ.get(variables.RECORDED_ORIGINS, "")))

    def on_import(_torch: ModuleType) -> None:
        from ranktrace._tracer.runtime.process import signals

        signals.wrap_handlers()
        with signals.handlers_deferred():
            attach()

    def attach() -> None:
        outcome = IMPORTED_TORCH
        try:
            from ranktrace._tracer.runtime import attach

            attach.attach(folder, seeds)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
            print(f"trace: this process is not recorded: {outcome}", file=sys.stderr)
        # Lets `trace record` say why, if nothing gets recorded.
        with contextlib.suppress(OSError), open(claim_file(folder, entropy, key), "w") as file:
            file.write(outcome)

    when_imported("torch", on_import)


def _obey_guard() -> None:
    """A replay's process that cannot be sure of its sandbox must not run the script."""
    if guard := os.environ.get(variables.GUARD):
        try:
            _run_script(guard)
        except Exception as error:
            message = f"trace: files cannot be protected on {os.uname().nodename}: {error}"
            print(message, file=sys.stderr, flush=True)
            os._exit(125)


def _run_script(path: str) -> None:
    """Run a script that the replay's sandbox has written."""
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, {"__name__": __name__})
