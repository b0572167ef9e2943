from collections import defaultdict
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.data_parallel import minority_ranks
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import some_of, span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind, Note


@rule("ranks-differ-in-setup", Category.DETERMINISM, Severity.INFO, needs=[needs.two_ranks])
def check(run: Run) -> Iterator[Fault]:
    """The ranks run different library versions, numerical settings or source files.

    **Why it matters.** A node with a stale checkout or another build of torch computes something
    else, and DDP averages the difference away without a word.

    **Fix.** Give every node the same environment and the same commit.

    **Not reported.** Libraries and files that only some ranks load, and the number of threads.
    """
    values: dict[str, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in run.ranks.values():
        for name, value in _setup(run, rank):
            values[name][value].append(rank.number)
    differing = {name: sides for name, sides in values.items() if len(sides) > 1}
    if differing:
        sides = next(iter(differing.values()))
        odd = minority_ranks({rank: value for value, ranks in sides.items() for rank in ranks})
        forwards = run.ranks[min(odd or run.ranks)].of_kind(Kind.FORWARD)
        described = [
            f"{name} is "
            f"{some_of([f'{value} on {span_of_ranks(ranks)}' for value, ranks in each.items()])}"
            for name, each in differing.items()
        ]
        yield Fault(
            step=0,
            ranks=list(run.ranks),
            blame=odd,
            message=f"The ranks are not set up alike: {'; '.join(described[:4])}.",
            sites=site(next(iter(forwards), None), "the first forward pass"),
            remedy="Give every node the same environment and the same commit.",
        )


def _setup(run: Run, rank: Rank) -> Iterator[tuple[str, object]]:
    yield from rank.process.get("versions", {}).items()
    for settings in rank.of_kind(Kind.SETTINGS)[:1]:
        yield from ((name, value) for name, value in settings.details.items() if name != "threads")
    for file in rank.file.named_notes(Note.SOURCE):
        if digest := rank.file.note(Note.SOURCE + file).get("sha256"):
            yield run.short_path(file), f"version {digest[:8]}"
