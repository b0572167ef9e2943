"""Renders the summary of `trace pack`: what the archive holds, and what was left out of it."""

from rich.text import Text

from ranktrace._analyzer.export.packing import PackContents
from ranktrace._analyzer.report.text.terminal import Lines, table
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.format.settings import format_size
from ranktrace._tracer.format.tensor_files import TensorFilePurpose

_MAX_OTHER_FILES = 5
_TENSOR_FILE_NOUNS = {
    TensorFilePurpose.SNAPSHOT: "snapshot",
    TensorFilePurpose.CHECKPOINT_MARK: "checkpoint mark",
    TensorFilePurpose.KEPT: "kept-tensor file",
    TensorFilePurpose.BLACK_BOX: "black-box file",
}


def packed_lines(contents: PackContents, *, tensors: bool, source: bool) -> Lines:
    """Yield the summary. `tensors` and `source` are the options of those names."""
    included = [
        f"{counted(contents.processes, 'trace')}: calls, fingerprints, messages and paths",
        f"the values of tensors of up to {TINY_BYTES} bytes, such as losses and short samples",
        "the command, with placeholders for tokens and passwords",
    ]
    left_out = []

    if contents.tensor_files:
        counts = contents.tensor_files.items()
        files = ", ".join(counted(count, _TENSOR_FILE_NOUNS[purpose]) for purpose, count in counts)
        if tensors:
            included.append(files)
        else:
            left_out.append(f"{files} (add --tensors)")
    if contents.sources:
        sources = f"the text of {counted(len(contents.sources), 'source file')}"
        if source:
            included.append(sources)
        else:
            left_out.append(f"{sources} (add --source)")
    if tensors:
        included.append("the seeds, from which all of the job's random draws follow")
    else:
        left_out.append("the seeds of unseeded draws, and large seeds (add --tensors)")
    if contents.others:
        left_out.append(f"other files in the folder: {some_of(contents.others, _MAX_OTHER_FILES)}")

    size = format_size(contents.archive.stat().st_size)
    yield Text(f"Wrote {contents.archive} ({size}), which unpacks into {contents.folder}/", "bold")
    yield from table(_labelled("included", included) + _labelled("left out", left_out), indent="  ")


def _labelled(label: str, lines: list[str]) -> list[list[str | Text]]:
    """Return a table row for each line, with the label beside the first."""
    return [[Text("" if index else label, "dim"), line] for index, line in enumerate(lines)]
