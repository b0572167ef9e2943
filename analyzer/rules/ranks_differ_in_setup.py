"""Compares library versions, numerical settings and source files between ranks."""

from collections import defaultdict
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.distributed.data_parallel import minority_ranks
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site_of_first
from ranktrace._analyzer.words import some_of, span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind, Note

# Another environment differs in many libraries at once, and a few are enough to show that.
_MAX_DIFFERENCES_LISTED = 4

_ValueByRank = dict[int, object]


@rule(
    "ranks-differ-in-setup",
    Category.DETERMINISM,
    Severity.INFO,
    needs=[needs.two_ranks],
    also_reads=[Probe.SETTINGS],
)
def check(run: Run) -> Iterator[Fault]:
    """The ranks run different library versions, numerical settings or source files.

    **Why it matters.** A node with a stale checkout or another build of torch computes something
    else, and DDP averages the difference away without a word.

    **Fix.** Give every node the same environment and the same commit.

    **Not reported.** Libraries and files that only some ranks load, and the number of threads.
    """
    setup: dict[str, _ValueByRank] = defaultdict(dict)
    for rank in run.ranks.values():
        for name, value in _setup_of(run, rank):
            setup[name][rank.number] = value
    differing = [name for name, values in setup.items() if len(set(values.values())) > 1]
    if not differing:
        return
    minority = sorted(minority_ranks(setup[differing[0]]))
    descriptions = [_describe(name, setup[name]) for name in differing[:_MAX_DIFFERENCES_LISTED]]
    shown_rank = run.ranks[min(minority or run.ranks)]
    yield Fault(
        step=0,
        ranks=list(run.ranks),
        blame=minority,
        message=f"The ranks are not set up alike: {'; '.join(descriptions)}.",
        sites=site_of_first(shown_rank.of_kind(Kind.FORWARD), "the first forward pass"),
        remedy="Give every node the same environment and the same commit.",
    )


def _setup_of(run: Run, rank: Rank) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each library version, numerical setting and source file."""
    yield from rank.versions.items()
    if settings := rank.of_kind(Kind.SETTINGS):
        for name, value in settings[0].details.items():
            if name != "threads":
                yield name, value
    for file in rank.file.named_notes(Note.SOURCE):
        if digest := rank.file.note(Note.SOURCE + file).get("sha256"):
            yield run.short_path(file), f"version {digest[:8]}"


def _describe(name: str, values: _ValueByRank) -> str:
    """Return a phrase such as `torch is 2.8 on rank 0 and 2.9 on rank 1`."""
    ranks_by_value: dict[object, list[int]] = defaultdict(list)
    for rank, value in values.items():
        ranks_by_value[value].append(rank)
    variants = [f"{value} on {span_of_ranks(ranks)}" for value, ranks in ranks_by_value.items()]
    return f"{name} is {some_of(variants)}"
