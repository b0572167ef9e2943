"""Counts, ranges, lists and percentages in sentences."""

from ranktrace._analyzer.words import counted, percent, some_of, span_of_ranks


def test_ranks_are_grouped():
    assert span_of_ranks([3]) == "rank 3"
    assert span_of_ranks([5, 0, 1, 2, 7, 8]) == "ranks 0-2, 5, 7-8"


def test_lists_are_cut_only_where_that_is_shorter():
    assert [some_of(list("abcd"[:count])) for count in (1, 2, 3, 4)] == [
        "a",
        "a and b",
        "a, b and c",
        "a, b and 2 more",
    ]


def test_numbers():
    assert [counted(1, "step"), counted(1200, "loss")] == ["1 step", "1,200 losses"]
    assert [percent(0.0614), percent(1.549), percent(2.04e-5)] == ["6.1%", "150%", "0.002%"]
