"""Tells the supervisor when this rank has recorded all that is to be verified."""

import json
import os
import time
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "RANKTRACE_REPLAY"
TARGETS_FILE = "targets.json"

# Long enough for peers that need nothing more from this rank; the others get it afterwards.
_PAUSE_SECONDS = 10


def attach(recorder: Any) -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    targets = json.loads((folder / TARGETS_FILE).read_text())
    reported = -1

    def watch() -> None:
        nonlocal reported
        rank = recorder.log.rank
        if (target := targets.get(str(rank))) is None:
            return
        if recorder.step != reported:
            reported = recorder.step
            (folder / f"progress{rank}").write_text(str(reported))
        if recorder.counts[target["kind"], target["phase"]] >= target["ordinal"]:
            del targets[str(rank)]
            recorder.log.drain()
            (folder / f"reached{rank}").touch()
            time.sleep(_PAUSE_SECONDS if target["pause"] else 0)

    recorder.after_commit.append(watch)
