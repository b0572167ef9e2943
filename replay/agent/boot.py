"""Loads the agent inside training, where `tracer` and `replay` may be the user's own modules.

The injected recorder runs this file by its path.
"""

import importlib
from typing import Any

_TRACER, _REPLAY = "_ranktrace", "_ranktrace.replay"


def attach(recorder: Any) -> None:
    aliases = importlib.import_module(f"{_TRACER}.launch.aliases")
    aliases.install(_REPLAY, {"tracer": _TRACER, "replay": _REPLAY})
    importlib.import_module(f"{_REPLAY}.agent.conductor").Conductor(recorder)
