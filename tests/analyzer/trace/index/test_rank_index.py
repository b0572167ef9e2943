"""The tables of an index say what the rank's events say."""

from ranktrace._analyzer.distributed.collectives import collective_signature, match_collectives
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._analyzer.trace.index.readings import REPLICATED_ROLES
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.vocabulary import Kind
from tests.fabricate import noise


def program(rank):
    rank.wrap()
    for step in range(3):
        rank.step(step)
        rank.collective("broadcast", sent=noise(step, size=4 + step), root=0)
        rank.collective("recv" if rank.number else "send", peer=1 - rank.number, tag=7)
        rank.collective("barrier", group="unknown")


def test_there_is_a_row_for_each_collective(make_run):
    rank = make_run(program, 2).rank(1)
    index, calls = index_of(rank), rank.of_kind(Kind.COLLECTIVE)
    table = index.collectives
    assert table.seqs.tolist() == [call.seq for call in calls]
    assert index.steps_of(table.seqs).tolist() == [call.step for call in calls]
    signatures = [table.args[at].signature for at in table.args_ids]
    assert signatures == [collective_signature(call) for call in calls]
    assert table.groups == {"0": ((0, 1), "gloo"), "unknown": None}


def test_there_is_a_row_for_each_reading_that_replicas_share(make_run):
    rank = make_run(program, 2).rank(1)
    rows = index_of(rank).readings.rows
    roles = [REPLICATED_ROLES[role] for role in rows["role"]]
    assert roles == ["weight", "applied_gradient", "updated_weight"] * 3 + ["weight"]
    for row, role in zip(rows, roles, strict=True):
        assert rank.event(row["step"], row["seq"]).rollups(role) == (row["rollup"],)


def test_collectives_are_matched_without_loading_an_event(make_run):
    run = open_run(make_run(program, 2).path)
    of_the_group, of_the_pair = match_collectives(run)
    assert (len(of_the_group), list(of_the_group.uneven())) == (6, [])
    assert (of_the_pair.members, of_the_pair.channel.tag, len(of_the_pair)) == ((0, 1), 7, 3)
    assert not any(rank.is_read for rank in run.ranks.values())
    assert [call.subject for call in of_the_pair[-1].calls.values()] == ["send", "recv"]
