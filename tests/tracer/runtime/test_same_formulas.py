"""`--level op` changes no bit, although torch computes some ops differently under a mode."""

import json

from ranktrace._analyzer.trace.opening import open_run


def test_results_and_gradients_are_those_of_a_plain_run(ran):
    facts = json.loads(ran("formulas").stdout)
    assert facts["under a mode"]["prod along"] != facts["plain"]["prod along"]
    assert facts["recorded"] == facts["afterwards"] == facts["plain"]
    assert facts["recorded under a mode"] == facts["under a mode"]


def test_their_ops_are_still_recorded(ran):
    run = open_run(ran("formulas").folder / "run")
    ops = {(op.subject, op.details.get("node")) for op in run.rank(0).of_kind("op")}
    assert {("aten.prod.dim_int", None), ("aten.div.Tensor", "ProdBackward1")} <= ops
    assert run.warnings == []
