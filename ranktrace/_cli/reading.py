"""What commands that read runs have in common: the run may be damaged, or a stranger's."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def reads_runs(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Caps its time and memory. If it meets damage midway, it begins again with what is whole."""

    @functools.wraps(command)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        from ranktrace._tracer.format.hdf5 import metadata_process

        metadata_process.start_early()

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
