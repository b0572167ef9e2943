"""Why one snapshot is not taken. Training goes on, and the next snapshot is tried as usual."""


class SnapshotLost(Exception):
    """The snapshot cannot be completed, for the reason in the message."""


class MemoryShort(SnapshotLost):
    """The host cannot spare the memory for the snapshot's copies."""
