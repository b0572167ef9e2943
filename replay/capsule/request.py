"""What the process that runs a capsule is asked to do."""

from dataclasses import dataclass


@dataclass
class Request:
    path: str
    device: str | None
    precision: bool
    patience: float
    progress: int  # a file's descriptor, for what it is doing
    answer: int  # another, for a result or an error
