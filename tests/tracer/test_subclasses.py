"""Weights and optimizer states inside wrapper subclasses, with the real torchao."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.training.models import model_summaries
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from tests.commands import PROGRAMS, ask, despite_gloo_exit_race, evidence

PROGRAM = PROGRAMS / "quantised.py"
PARAMETERS, BAD_STEP = 2 * 64 * 64 + 64, 5
matrix = pytest.mark.matrix


@pytest.fixture
def train(forker, tmp_path_factory):
    def run_job(*words, ranks=1, into="run"):
        folders = []

        def start():
            folders.append(tmp_path_factory.mktemp("quantised"))
            return forker.run(
                PROGRAM, "cpu", *words, cwd=folders[-1], ranks=ranks, record_into=into
            )

        done = despite_gloo_exit_race(start)
        assert done.returncode == 0, done.stderr
        done.run = open_run(folders[-1] / into) if into else None
        return done

    return run_job


@pytest.mark.parametrize(
    ("kind", "ranks", "dtype"),
    [
        ("nf4", 1, "uint8"),
        pytest.param("int8", 1, "int8", marks=matrix),
        pytest.param("float8", 1, "uint8", marks=matrix),
        pytest.param("int8-training", 1, "int8", marks=matrix),
        pytest.param("nf4", 2, "uint8", marks=matrix),
        pytest.param("float8-training", 2, "float32", marks=matrix),
    ],
)
def test_wrapped_weights_are_read_and_counted(train, kind, ranks, dtype):
    job = train(kind, ranks=ranks)
    for rank in job.run.ranks.values():
        (model,) = model_summaries(rank)
        assert (model.parameters, model.tensors, model.is_sharded) == (PARAMETERS, 3, ranks > 1)
        weights = rank.of_kind("forward")[-1].tensors("weight")
        assert weights[model.name, "base.weight"].layout["dtype"] == dtype
        assert any(name.startswith("base.weight.") for _, name in weights)
    verdict = check(job.run)
    assert (verdict.findings, verdict.shortfall) == ([], "")


@matrix
@pytest.mark.parametrize("kind", ["float8", "8-bit-states"])
def test_reading_them_changes_no_bit(train, kind):
    assert evidence(train(kind).stdout) == evidence(train(kind, into=None).stdout)


@matrix
@pytest.mark.parametrize("kind", ["float8-training", "int8-training"])
def test_a_nan_in_a_wrapped_weight_is_found_in_its_step(train, kind):
    (finding,) = check(train(kind, "--nan").run).alarms
    assert (finding.rule, finding.step) == ("non-finite", BAD_STEP)
    assert finding.tensors == ["base.weight"]


@matrix
@pytest.mark.parametrize(
    ("kind", "ranks"), [("8-bit-states", 1), ("int8-training", 1), ("float8-training", 2)]
)
def test_a_snapshot_restores_them(recorded, kind, ranks):
    job = recorded(PROGRAM, "cpu", kind, ranks=ranks, options=("--snapshot-every", 4))
    result = ask("replay", "run", "--step", 6, cwd=job.folder)
    assert (result["exact"], result["from_step"], result["fallbacks"]) == (True, 4, []), result


def test_a_weight_that_cannot_be_read_is_a_gap(train):
    job = train("hidden")
    assert "cannot be read (base.weight): Hidden shows no tensors" in job.stderr
    verdict = check(job.run)
    assert (verdict.findings, verdict.shortfall) == ([], "The trace has a gap.")
    assert "non-finite" in verdict.skipped_by_reason["a part of the weights cannot be read"]


class Wrapper(torch.Tensor):
    def __new__(cls, shape, **inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bfloat16)
        vars(wrapper).update(inner)
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"reading a wrapper ran {func}")


class LikeTransformerEngine(Wrapper):
    """Its Float8Tensor lists those of three attributes that are not None."""

    def __tensor_flatten__(self):
        names = ("_data", "_transpose", "_scale_inv")
        return [name for name in names if getattr(self, name) is not None], {}


def piece_names(tensor):
    return [piece.name for piece in local_pieces([NamedTensor("w", tensor)])]


def test_a_transposed_copy_is_read_only_while_it_is_valid():
    codes = torch.zeros(2, 8, dtype=torch.uint8)
    weight = LikeTransformerEngine(
        (2, 8), _data=codes, _transpose=None, _scale_inv=torch.ones(1), main_grad=torch.ones(2, 8)
    )
    assert piece_names(weight) == ["w", "w._scale_inv"]
    weight._transpose, weight._transpose_invalid = codes.T.clone(), False
    assert piece_names(weight) == ["w", "w._transpose", "w._scale_inv"]
    weight._transpose_invalid = True
    assert piece_names(weight) == ["w", "w._scale_inv"]
    assert local_pieces([NamedTensor("w", weight)])[0].tensor is codes


class AsksForItsScale(Wrapper):
    """As torchao's float8 weight for FSDP2 does."""

    def __tensor_flatten__(self):
        return ["inner", "scale"] if self.scale else ["inner"], {}


class NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} would wait for a device")


def test_flattening_asks_no_tensor_for_its_value():
    weight = AsksForItsScale((4,), inner=torch.ones(4, dtype=torch.bfloat16), scale=torch.ones(()))
    with NoOperators():
        assert piece_names(weight) == ["w", "w.scale"]
