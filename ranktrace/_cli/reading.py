"""Guards the commands that read runs, since a run may be damaged, unfinished, or a stranger's."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def reads_runs(command: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a command so that it runs within a budget of time and memory.

    The command starts again if the run is compacted while it reads. If it meets damage midway, it
    starts again with all rows verified first, and so answers from the part that is intact.
    """

    @functools.wraps(command)
    def guarded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        from ranktrace._tracer.format.hdf5 import metadata_process

        metadata_process.start_early()  # so that its start overlaps with the imports below

        from ranktrace._analyzer.trace.opening import retry_on_compaction, verifying_all_rows
        from ranktrace._analyzer.trace.resource_limits import ResourceBudget, enforce_budget
        from ranktrace._tracer.format.errors import Unreadable

        read = functools.partial(command, *arguments, **options)
        with enforce_budget(ResourceBudget()):
            try:
                return retry_on_compaction(read)
            except Unreadable:
                with verifying_all_rows():
                    return retry_on_compaction(read)

    return guarded
