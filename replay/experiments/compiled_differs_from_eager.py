from collections.abc import Iterator

from ranktrace._replay.subjects.compiled.call import CompiledCall
from ranktrace._replay.subjects.compiled.comparison import Difference, compare
from ranktrace._replay.subjects.compiled.origin import find_origin
from ranktrace._replay.subjects.compiled.results import ResultKey
from ranktrace._replay.verify.experiment import SourceLine, Unexamined, Violation, experiment

# A wrong output explains wrong state and gradients, so the message names the first of these.
_KINDS_IN_ORDER = ("output", "gradient", "state", "counter")
_MAX_LISTED_TENSORS = 20

_REMEDY = (
    'Compare with `backend="eager"` and `backend="aot_eager"` to see which stage of the compiler '
    "is at fault, and keep that code out of the graph with `torch.compiler.disable`. Check what "
    "the program has promised the compiler: constant results, skipped guards, an op's schema."
)
_TORCHSCRIPT_REMEDY = (
    "TorchScript keeps the branches, Python values and train mode of the moment of conversion. "
    "Train the Python code, or convert it again whenever one of those changes."
)


@experiment(
    "compiled-differs-from-eager",
    group="second-way",
    subject="compiled",
    category="numerics",
    severity="error",
    explains=["parameter-without-gradient", "dropout-in-eval", "training-in-eval-mode"],
)
def run(call: CompiledCall) -> Iterator[Violation | Unexamined]:
    """Compiled code gives other outputs, gradients or state than the same call does eagerly.

    **Why it matters.** The model that is trained is not the one in the source. `torch.compile` can
    drop a custom backward, miss a hook, or keep a value that has since changed, and
    `torch.jit.trace` keeps the branches and the train mode of its example. Nothing raises an error.

    **Fix.** Keep the line that is named out of the graph with `torch.compiler.disable`, or correct
    the backend, the custom op's schema or the promise of a constant. In place of a trace, train the
    Python module.

    **Not reported.** Differences below 0.5%, or 5% in 16 bits, or within what rounding errors do to
    that result. Other random numbers from the same distribution, as Inductor's dropout draws.
    Integer outputs, Python counters and attributes that only one side assigns are `info`. A call
    that communicates, takes from an iterator or runs as a CUDA graph is not compared, and neither
    is the outer part of a model whose inner modules FSDP shards.
    """
    comparison = compare(call)
    name = call.code.name
    if not comparison.has_gradients and not call.has_own_backward:
        yield Unexamined(f"The gradients of {name} were not compared: they need a whole backward.")
    if comparison.unrepeatable:
        yield Unexamined(f"Results of {name} that change from call to call were not compared.")
    certain = [each for each in comparison.differences if not each.is_doubtful]
    differences = certain or comparison.differences
    if not differences:
        return

    differences.sort(key=lambda each: (_KINDS_IN_ORDER.index(each.key.kind), -each.relative))
    message = f"Under {call.code.compiler}, {_describe(differences[0], name)}"
    draws_differ = comparison.has_drawn and not differences[0].detail
    if draws_differ:
        message += ", on average over random draws"
    if len(differences) > 1:
        message += f". {len(differences)} of its results differ"
    lines = [
        SourceLine(call.code.compiled_at, "compiled here"),
        SourceLine(call.called_at, "called here"),
    ]
    origin = find_origin(call, [each.key for each in differences], draws_differ)
    if origin and origin.module:
        message += f". The difference arises in {origin.module}"
    if origin and origin.stack[:1] != call.called_at[:1]:
        lines.insert(0, SourceLine(origin.stack, origin.label))
    yield Violation(
        message=f"{message}.",
        remedy=_REMEDY if call.code.compiler == "torch.compile" else _TORCHSCRIPT_REMEDY,
        lines=lines,
        tensors=[each.key.name for each in differences[:_MAX_LISTED_TENSORS]],
        severity=None if certain else "info",
    )


def _describe(difference: Difference, code: str) -> str:
    result = _name_of(difference.key, code)
    if difference.detail == "is zero":
        return f"{result} is zero, while the eager one is not"
    if difference.detail:
        return f"{result} {difference.detail}"
    return f"{result} differs by {difference.relative:.1%} from that of the same call run eagerly"


def _name_of(key: ResultKey, code: str) -> str:
    if key.kind == "output":
        return f"the output{key.name.removeprefix('output').replace('.', ' ', 1)} of {code}"
    if key.is_gradient:
        return f"the gradient of {key.name.removesuffix('.grad')} in {code}"
    return f"the state {key.name} after {code}"
