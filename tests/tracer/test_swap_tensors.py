"""`torch.utils.swap_tensors` fails on a tensor to which the recorder holds a reference."""

from ranktrace._analyzer.trace.opening import open_run


def test_tensors_can_be_swapped_during_and_after_a_recording(ran):
    done = ran("swaps")
    assert done.stdout == "torch.float64\n"
    rank = open_run(done.folder / "run").rank(0)
    assert (len(rank.updates), rank.of_kind("gap")) == (3, [])
