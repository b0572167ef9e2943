"""`trace export` as Parquet tables."""

import json
import re

import duckdb
import numpy as np
import pandas as pd
import pytest

from ranktrace._analyzer.export import tables
from ranktrace._analyzer.export.schemas import SCHEMAS
from tests.commands import ROOT
from tests.fabricate import bypassed, fabricate, healthy, noise

MANUAL = (ROOT / "docs/export.md").read_text()


def query(sql):
    return duckdb.sql(sql).fetchall()


def test_pandas_and_duckdb_read_what_was_recorded(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", 7)
    run = fabricate(tmp_path, bypassed, 2)
    assert cli("export", "run", "-o", "deep/out").status == 0
    events = pd.read_parquet("deep/out/events.parquet")
    assert len(events) == sum(len(rank.events) for rank in run.ranks.values())
    update = events[events.kind == "optimizer_step"].iloc[-1]
    assert (update["rank"], update.step, update.file, update.line) == (1, 3, "train.py", 12)
    assert (update.seconds, json.loads(update.details)["groups"]) == (0.001, [{"lr": 0.1}])

    prints = pd.read_parquet("deep/out/fingerprints.parquet")
    first = prints[(prints.name == "first.weight") & (prints.role == "weight")].iloc[0]
    stored = run.rank(0).of_kind("forward")[0].tensors("weight")["Net", "first.weight"]
    assert (first.hash, first.model, first.replicas) == (stored.hash, "Net", "0-1")
    assert first.norm == pytest.approx(np.linalg.norm(noise("first.weight")))
    assert np.array_equal(first.sketch, stored.fingerprint["sketch"])

    assert query("select rule, ranks, line from 'deep/out/findings.parquet'") == [
        ("ddp-wrapper-bypassed", [0, 1], 10)
    ]
    assert query("select rank, host, steps from 'deep/out/ranks.parquet'")[1] == (1, "node", 4)
    assert query("select ending, loss from 'deep/out/steps.parquet' where rank = 0")[3:] == [
        ("update", 1.0),
        ("tail", None),
    ]


def test_the_manual_has_every_column_and_its_queries_run(cli):
    for name, schema in SCHEMAS.items():
        section = MANUAL.partition(f"### {name}\n")[2].partition("\n#")[0]
        firsts = re.findall(r"^\| (`.*?) \|", section, re.M)
        assert re.findall(r"`(\w+)`", " ".join(firsts)) == schema.names
    cli("export", ROOT / "traces/sample-v1", "-o", "tables")
    parted, slowest = map(query, re.findall(r"```sql\n(.*?)```", MANUAL, re.S))
    assert parted == [(name, 0) for name in ("0.bias", "0.weight", "2.bias", "2.weight")]
    assert len(slowest) == 5


def test_steps_and_ranks_narrow_every_table(cli, tmp_path):
    fabricate(tmp_path, bypassed, 2)
    cli("export", "run", "--steps", "1,3:", "--rank", 1)
    for name in ("steps", "events", "fingerprints"):
        found = query(f"select distinct rank, step from 'tables/{name}.parquet' order by 2")
        assert found == [(1, 1), (1, 3), (1, 4)]
    assert list(pd.read_parquet("tables/findings.parquet")) == SCHEMAS["findings"].names
    assert query("select * from 'tables/findings.parquet'") == []


def test_odd_names_and_values_survive(cli, tmp_path):
    def program(rank):
        rank.weights = {"=1+1\udcff\x00": np.full(64, np.nan, np.float32)}
        rank.event("log", "\udcff", limit=float("inf"))
        bypassed(rank)

    fabricate(tmp_path, program, 2)
    assert cli("export", "run").status == 0
    assert query(
        "select distinct name, nonfinite from 'tables/fingerprints.parquet' where role = 'weight'"
    ) == [("=1+1\\udcff\x00", 64)]
    assert query("select subject, details->>'limit' from 'tables/events.parquet'")[0] == (
        "\\udcff",
        None,
    )


def test_a_failure_leaves_the_earlier_tables(cli, tmp_path):
    fabricate(tmp_path, healthy)
    cli("export", "run", "-o", "run/tables")
    assert cli("export", "run", "-o", "run/tables").status == 0
    (last := tmp_path / "run/tables/findings.parquet").unlink()
    last.mkdir()
    before = (tmp_path / "run/tables/steps.parquet").read_bytes()
    assert cli("export", "run", "-o", "run/tables", "--steps", 1).status == 2
    assert (tmp_path / "run/tables/steps.parquet").read_bytes() == before
    assert len(list(last.parent.iterdir())) == len(SCHEMAS)
