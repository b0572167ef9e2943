"""How a capsule's ops and lines are named, in JSON and in text."""

from collections import Counter
from collections.abc import Mapping

from rich.text import Text

from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.text.terminal import Lines
from ranktrace._analyzer.words import some_of
from ranktrace._replay.capsule.index import Site
from ranktrace._replay.capsule.result import Call, CapsuleResult
from ranktrace._replay.fault import name_op
from ranktrace._tracer.format.reading.reader import Location

_SHOWN_FRAMES = 3


def call_json(call: Call) -> Json:
    module, node, stack = call.site
    locations = [{"file": at.file, "line": at.line} for at in stack]
    return {"op": call.op, "module": module, "backward": node or None, "locations": locations}


def describe_call(call: Call) -> str:
    return name_op({"op": call.op, "module": call.site.module, "node": call.site.node})


def site_lines(result: CapsuleResult, site: Site, frames: int = _SHOWN_FRAMES) -> Lines:
    places = [place_of(at) for at in site.stack[:frames]]
    for place, at in zip(places, site.stack, strict=False):
        padded = place.ljust(max(map(len, places)))
        yield Text.assemble("  ", (f"{padded} |  ", "cyan"), source_of(result, at))


def place_of(at: Location) -> str:
    return f"{at.file}:{at.line}"


def source_of(result: CapsuleResult, at: Location) -> str:
    return result.sources.get(at.file, {}).get(str(at.line), "")


def listed(calls: Mapping[str, int]) -> str:
    return some_of([name for name, _ in Counter(calls).most_common()], 3)
