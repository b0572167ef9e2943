"""The start-up sequence of every Python process of a recorded command.

`trace record` puts `ranktrace/_bootstrap` on PYTHONPATH, and its `sitecustomize` calls `start`
before the script runs. This fixes the process's seeds and begins to watch its config files. The
recorder itself is imported only once the program imports torch, so launchers stay light.
"""

import contextlib
import importlib
import os
import sys
from types import ModuleType

from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.startup import process_keys, process_origin
from ranktrace._tracer.launch.startup.config_files import config_files
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.launch.startup.seeds import SeedSource, restart_with_known_hash_seed

_UNPROTECTED_EXIT_STATUS = 125  # as `env` and `timeout` exit when they fail themselves


def start() -> None:
    """Prepare this process for recording. Do nothing outside a recorded command."""
    folder = os.environ.get(variables.FOLDER)
    entropy = os.environ.get(variables.ENTROPY)
    if not folder or not entropy:
        return

    key = os.environ.pop(variables.RESTARTED, None)
    if key:
        del os.environ["PYTHONHASHSEED"]  # or every child would share it
    else:
        _enter_replay_sandbox()
        key, recorded_variables = _claim_key(folder, entropy)
        os.environ.update(recorded_variables)
        entropy = os.environ[variables.ENTROPY]
        restart_with_known_hash_seed(entropy, key, recorded_variables)
    process_origin.capture(entropy, key)
    seeds = SeedSource(entropy, process_keys.ProcessKey(key))

    if preload := os.environ.get(variables.PRELOAD):
        _run_script(preload)
    # A replay that lists the script's inputs asks who opens each file, and would find our wrapper
    # around `open`. So it goes without the copies of config files.
    if inputs_module := os.environ.get(variables.INPUTS):
        importlib.import_module(inputs_module).install(variables.allowed)
    else:
        replay_folder = os.path.dirname(os.environ.get(variables.RECORDED_ORIGINS, ""))
        config_files.watch(folder, replay_folder)

    def on_torch_import(_torch: ModuleType) -> None:
        from ranktrace._tracer.runtime.process import signals

        signals.wrap_handlers()
        with signals.handlers_deferred():
            _attach_recorder(folder, seeds, process_keys.claim_file(folder, entropy, key))

    when_imported("torch", on_torch_import)


def _claim_key(folder: str, entropy: str) -> tuple[str, dict[str, str]]:
    """Return this process's key and, in a replay, the variables that it had when recorded."""
    for origin in process_origin.recorded_candidates():
        if process_keys.try_claim(folder, origin["entropy"], origin["key"]):
            return origin["key"], process_origin.variables_of(origin)
    return process_keys.claim_new_key(folder, entropy), {}


def _attach_recorder(folder: str, seeds: SeedSource, claim_file: str) -> None:
    """Attach the recorder, and note the outcome, so that `trace record` can explain a failure."""
    outcome = process_keys.IMPORTED_TORCH
    try:
        from ranktrace._tracer.runtime import attach

        attach.attach(folder, seeds)
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
        print(f"trace: this process is not recorded: {outcome}", file=sys.stderr)
    with contextlib.suppress(OSError), open(claim_file, "w") as file:
        file.write(outcome)


def _enter_replay_sandbox() -> None:
    """In a replay, confine this process. Exit if that fails, since the script must not run then."""
    guard = os.environ.get(variables.GUARD)
    if not guard:
        return
    try:
        _run_script(guard)
    except Exception as error:
        message = f"trace: files cannot be protected on {os.uname().nodename}: {error}"
        print(message, file=sys.stderr, flush=True)
        os._exit(_UNPROTECTED_EXIT_STATUS)


def _run_script(path: str) -> None:
    """Run a script that the replay's sandbox has written."""
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, {"__name__": __name__})
