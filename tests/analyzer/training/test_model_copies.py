import pytest

from ranktrace._analyzer.training.model_copies import CopyKind, ModelCopy, model_copies


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("reference", CopyKind.FROZEN),
        ("target_network", CopyKind.PERIODIC),
        ("moving_average", CopyKind.MOVING_AVERAGE),
    ],
)
def test_a_copy_is_told_by_how_it_follows_its_source(rank_of, name, kind):
    assert model_copies(rank_of(name)) == {"Teacher": ModelCopy("Teacher", "Student", kind)}


@pytest.mark.parametrize("name", ["own_teacher", "resumes", "validates"])
def test_other_weights_and_trained_models_are_no_copies(rank_of, name):
    assert model_copies(rank_of(name)) == {}
