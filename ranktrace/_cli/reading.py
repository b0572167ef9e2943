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
        from ranktrace._tracer.format import scout

        scout.send_ahead()

        from ranktrace._analyzer.allowance import Allowance, capped
        from ranktrace._analyzer.opening import despite_compaction, thoroughly
        from ranktrace._tracer.format.errors import Unreadable

        read = functools.partial(command, *arguments, **options)
        with capped(Allowance()):
            try:
                return despite_compaction(read)
            except Unreadable:
                with thoroughly():
                    return despite_compaction(read)

    return guarded
