import pytest

from ranktrace._analyzer.trace.opening import open_run


@pytest.fixture
def rank_of(ran):
    """Return the only rank of one of the programs in tests/programs/training_concepts.py."""
    return lambda name: open_run(ran("training_concepts").folder / name).ranks[0]
