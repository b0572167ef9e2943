import pytest

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.settings import parse_settings


def parse(**options):
    return parse_settings(**{"free_bytes": 10**12} | options)


def test_windows_of_steps():
    settings = parse(level="op", steps="3, 10:12,100:")
    assert [step for step in range(102) if settings.covers(step)] == [3, 10, 11, 100, 101]
    assert parse(level="op", steps=":2").steps == [[0, 2]]


def test_a_pattern_covers_what_its_modules_hold():
    settings = parse(level="module", match=["encoder.*", "head"])
    paths = ["encoder", "encoder.0", "encoder.0.norm", "head.1", "header"]
    assert [settings.matches(path) for path in paths] == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("text", "size"),
    [("500MB", 5 * 10**8), ("1.5 g", 15 * 10**8), ("2GiB", 2**31), ("3000000", 3e6)],
)
def test_sizes(text, size):
    assert parse(max_size=text).max_size == size


def test_the_default_size_leaves_the_disk_to_others():
    assert [parse().max_size, parse(free_bytes=8 * 10**9).max_size] == [50 * 10**9, 2 * 10**9]


def test_keeping_activations_needs_their_level():
    assert [parse(keep="activations").level, parse(keep="grads").level] == ["module", "step"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": "weight"}, "cannot keep 'weight'; choose from weights"),
        ({"steps": "1:2"}, "--steps narrows"),
        ({"match": ["a"]}, "--match narrows"),
        ({"level": "op", "steps": "5:5"}, "holds no step"),
        ({"level": "op", "steps": "1-5"}, "'1-5' is no step or range"),
        ({"level": "op", "steps": ""}, "'' is no step or range"),
        ({"max_size": "big"}, "'big' is no size"),
        ({"max_size": "20"}, "cannot be held to 20 bytes"),
    ],
)
def test_mistakes(options, cause):
    with pytest.raises(TraceError, match=cause):
        parse(**options)
