import pytest

from tests.replay.capsule.support import ALONE, ON_RANKS, capsule_server


@pytest.fixture(scope="session")
def taped(ran):
    """The capsule of a scenario of tests/programs/taped.py."""

    def capsule(name, rank=0):
        names = next((group for group in (ALONE, ON_RANKS) if name in group), (name,))
        done = ran("taped", *names, ranks=2 if name in ON_RANKS else 1)
        return done.folder / f"{name}{rank or ''}.h5"

    return capsule


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    with capsule_server(tmp_path_factory.mktemp("server")) as run_capsule:
        yield run_capsule
