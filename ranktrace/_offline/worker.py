"""What a Dask worker imports, whose program may have an `analyzer` of its own."""

from analyzer.executor.tasks import perform
from analyzer.executor.visiting import release, unseen

__all__ = ["perform", "release", "unseen"]
