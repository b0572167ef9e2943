"""Each rank's parameters, with their places and their replicas."""

from collections.abc import Sequence

from rich.text import Text

from ranktrace._analyzer.distributed.parameter_placement import (
    ParameterPlacement,
    parameter_placements,
)
from ranktrace._analyzer.report.text.terminal import Lines, heading, table
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.models import model_titles
from ranktrace._analyzer.words import span_of_ranks


def parameter_lines(run: Run, ranks: Sequence[Rank]) -> Lines:
    """Ranks that hold the same are shown once."""
    alike: dict[tuple[tuple[str, ...], ...], list[int]] = {}
    for rank in ranks:
        names = model_titles(rank)
        rows = tuple(_row(parameter, names) for parameter in parameter_placements(run, rank))
        alike.setdefault(rows, []).append(rank.number)
    for index, (rows, numbers) in enumerate(alike.items()):
        yield from [Text()] * bool(index)
        yield Text(f"Parameters on {span_of_ranks(numbers)}", "bold")
        if not rows:
            yield Text("  none were read")
            continue
        columns = heading("model", "name", "dtype", "shape", "piece", "held by")
        yield from table([columns, *rows], indent="  ")


def _row(parameter: ParameterPlacement, names: dict[str, str]) -> tuple[str, ...]:
    holders = span_of_ranks(parameter.replicas) + " (inferred)" * parameter.is_inferred
    dtype, shape = parameter.layout["dtype"], str(parameter.whole_shape)
    model = names.get(parameter.model, parameter.model)
    return model, parameter.name, dtype, shape, _piece(parameter), holders


def _piece(parameter: ParameterPlacement) -> str:
    layout = parameter.layout
    if "offsets" in layout:
        box = zip(layout["offsets"], layout["shape"], parameter.whole_shape, strict=True)
        return f"[{', '.join(':' if n == whole else f'{at}:{at + n}' for at, n, whole in box)}]"
    if "start" in layout:
        size = layout["shape"][0] if layout["shape"] else 1
        return f"flat [{layout['start']}:{layout['start'] + size}]" if size else "none"
    return "scattered" if "whole_shape" in layout else "whole"
