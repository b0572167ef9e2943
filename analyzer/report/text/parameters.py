"""Renders `trace show --parameters`: which piece of each parameter a rank holds, and who else."""

from collections.abc import Mapping, Sequence

from rich.text import Text

from ranktrace._analyzer.distributed.parameter_placement import (
    ParameterPlacement,
    parameter_placements,
)
from ranktrace._analyzer.report.content.formatting import TableRow
from ranktrace._analyzer.report.text.terminal import Lines, heading, table
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.models import model_titles
from ranktrace._analyzer.words import span_of_ranks


def parameter_lines(run: Run, ranks: Sequence[Rank]) -> Lines:
    """Yield a table of each rank's parameters. Ranks that hold the same share one table."""
    ranks_by_rows: dict[tuple[TableRow, ...], list[int]] = {}
    for rank in ranks:
        titles = model_titles(rank)
        rows = tuple(_row(parameter, titles) for parameter in parameter_placements(run, rank))
        ranks_by_rows.setdefault(rows, []).append(rank.number)
    for index, (rows, numbers) in enumerate(ranks_by_rows.items()):
        if index:
            yield Text()
        yield Text(f"Parameters on {span_of_ranks(numbers)}", "bold")
        if rows:
            columns = heading("model", "name", "dtype", "shape", "piece", "held by")
            yield from table([columns, *rows], indent="  ")
        else:
            yield Text("  none were read")


def _row(parameter: ParameterPlacement, titles: Mapping[str, str]) -> TableRow:
    holders = span_of_ranks(parameter.replicas)
    if parameter.is_inferred:
        holders += " (inferred)"
    return (
        titles.get(parameter.model, parameter.model),
        parameter.name,
        parameter.layout["dtype"],
        str(parameter.whole_shape),
        _describe_piece(parameter),
        holders,
    )


def _describe_piece(parameter: ParameterPlacement) -> str:
    """Return the rank's piece as an index into the whole tensor, such as `[0:16, :]`."""
    piece = parameter.layout
    if "offsets" in piece:  # a block, as of a DTensor
        slices = []
        dimensions = zip(piece["offsets"], piece["shape"], parameter.whole_shape, strict=True)
        for offset, size, whole_size in dimensions:
            slices.append(":" if size == whole_size else f"{offset}:{offset + size}")
        return f"[{', '.join(slices)}]"
    if "start" in piece:  # a stretch of the flattened tensor
        size = piece["shape"][0] if piece["shape"] else 1
        return f"flat [{piece['start']}:{piece['start'] + size}]" if size else "none"
    return "scattered" if "whole_shape" in piece else "whole"
