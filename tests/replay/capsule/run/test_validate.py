"""An index with a wrong type is refused, with the place of the mistake and none of its content."""

import pytest

from ranktrace._replay.capsule.index import MalformedCapsule, as_stored
from ranktrace._replay.capsule.run.validate import read_capsule_index
from ranktrace._tracer.format.capsule_file import open_capsule
from tests.replay.capsule.support import SAMPLE, crafting, entries, parts_of

WRONG = "has the wrong type or an impossible value"
TOO_LARGE = 2**63


def read(path):
    with open_capsule(path) as file:
        return read_capsule_index(file)


def first_op(index):
    return entries(index, "op")[0]


def test_the_sample_is_stored_again_as_it_was():
    assert as_stored(read(SAMPLE)) == parts_of(SAMPLE).index


def test_unknown_keys_are_ignored(tmp_path):
    with crafting(SAMPLE, tmp_path / "step.h5") as parts:
        parts.index["later"] = first_op(parts.index)["later"] = [1]
    assert read(tmp_path / "step.h5") == read(SAMPLE)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda index: index.pop("entries"), "index is incomplete"),
        (lambda index: index.pop("views"), "index is incomplete"),
        (lambda index: index.update(entries={}), f"index.entries {WRONG}"),
        (lambda index: index.update(step="1"), f"index.step {WRONG}"),
        (lambda index: index.update(step=True), f"index.step {WRONG}"),
        (lambda index: index.update(rank=TOO_LARGE), f"index.rank {WRONG}"),
        (lambda index: index.update(exception=3), "index.exception is not an object"),
        (lambda index: index["entries"].insert(0, 3), r"entries\[0\] is of no known kind"),
        (lambda index: first_op(index).update(kind=["op"]), "is of no known kind"),
        (lambda index: first_op(index).pop("site"), r"entries\[\d+\] is incomplete"),
        (lambda index: first_op(index).update(site=0.0), rf"entries\[\d+\].site {WRONG}"),
        (lambda index: first_op(index)["outputs"][0].update(position=TOO_LARGE), WRONG),
        (lambda index: index["storages"].append(["cpu", TOO_LARGE]), WRONG),
        (lambda index: index["sites"].append(["", "", [["a.py", TOO_LARGE, "f"]]]), WRONG),
        (
            lambda index: entries(index, "load")[0].update(cause="\x1b - at `$.a`"),
            rf"^index.entries\[\d+\].cause {WRONG}$",
        ),
    ],
)
def test_a_wrong_type_is_refused(tmp_path, spoil, message):
    with crafting(SAMPLE, tmp_path / "step.h5") as parts:
        spoil(parts.index)
    with pytest.raises(MalformedCapsule, match=message):
        read(tmp_path / "step.h5")
