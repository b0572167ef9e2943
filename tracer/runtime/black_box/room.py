"""How large this rank's copy of the weights may be, in host memory and on the disk."""

import shutil

from ranktrace._tracer.launch.background import ends_within, in_background
from ranktrace._tracer.runtime.process.facts import rank_facts, ranks_on_this_host
from ranktrace._tracer.runtime.process.launch_ranks import LaunchRanks
from ranktrace._tracer.runtime.process.memory import free_memory
from ranktrace._tracer.runtime.recorder import Recorder

# The pinned copy is copied once more for the file, and snapshots need most of what can be spared.
_SHARE_OF_FREE_MEMORY = 0.1
_SHARE_OF_DISK = 0.25  # more would push out the snapshot that a replay starts from
_WAIT_SECONDS = 0.2  # for a folder that may have stalled


def room_in_memory() -> float:
    """Return the bytes that the copy may take in addition to what it has."""
    return _SHARE_OF_FREE_MEMORY * free_memory() / ranks_on_this_host()


def room_on_disk(recorder: Recorder) -> float:
    """Return the bytes that its file may take. Like snapshots, it is outside the default limit."""
    settings = recorder.settings
    folder = recorder.log.folder
    if settings.max_size_is_default and not settings.keep:
        usage = in_background(lambda: shutil.disk_usage(folder))
        if ends_within(usage, _WAIT_SECONDS) and not usage.exception():
            return _SHARE_OF_DISK * usage.result().free / int(rank_facts()["world_size"])
    return _SHARE_OF_DISK * settings.max_size / LaunchRanks(folder.parent).count()
