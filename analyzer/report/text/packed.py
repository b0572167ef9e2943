"""What an archive holds, and what was left out of it."""

from rich.text import Text

from ranktrace._analyzer.export.packing import PackContents
from ranktrace._analyzer.report.text.terminal import Lines, table
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.format.settings import format_size
from ranktrace._tracer.format.tensor_files import TensorFilePurpose

_BUNDLES = {
    TensorFilePurpose.SNAPSHOT: "snapshot",
    TensorFilePurpose.KEPT: "kept-tensor file",
    TensorFilePurpose.BLACK_BOX: "black-box file",
}


def packed_lines(contents: PackContents, *, tensors: bool, source: bool) -> Lines:
    size = format_size(contents.archive.stat().st_size)
    yield Text(f"Wrote {contents.archive} ({size}), which unpacks into {contents.folder}/", "bold")
    held = [
        f"{counted(contents.processes, 'trace')}: calls, fingerprints, messages and paths",
        f"the values of tensors of up to {TINY_BYTES} bytes, such as losses and short samples",
        "the command, with placeholders for tokens and passwords",
    ]
    left_out = []
    bundles = [counted(count, _BUNDLES[purpose]) for purpose, count in contents.bundles.items()]
    sources = [f"the text of {counted(len(contents.sources), 'source file')}"]
    for what, is_packed, flag in (
        (bundles, tensors, "--tensors"),
        (sources * bool(contents.sources), source, "--source"),
    ):
        if what and is_packed:
            held.append(", ".join(what))
        elif what:
            left_out.append(f"{', '.join(what)} (add {flag})")
    if tensors:
        held.append("the seeds, from which all of the job's random draws follow")
    else:
        left_out.append("the seeds of unseeded draws, and large seeds (add --tensors)")
    if contents.others:
        left_out.append(f"other files in the folder: {some_of(contents.others, 5)}")
    rows: list[list[str | Text]] = [
        [Text("" if number else label, "dim"), line]
        for label, lines in (("included", held), ("left out", left_out))
        for number, line in enumerate(lines)
    ]
    yield from table(rows, indent="  ")
