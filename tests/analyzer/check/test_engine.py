"""How the engine turns a rule's faults into findings."""

import json

from tests.fabricate import healthy


def test_a_line_that_a_rule_names_twice_is_listed_once(make_run, cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "from ranktrace.rules import Fault, rule, site\n"
        "@rule('twice', 'update', 'info')\n"
        "def check(run):\n"
        "    sites = site(run.ranks[0].of_kind('backward')[0])\n"
        "    yield Fault(step=0, ranks=[0], message='', remedy='', sites=sites + sites)\n"
    )
    done = cli("check", make_run(healthy).path, "--rules", "own.py", "--format", "json")
    (finding,) = json.loads(done.out)["findings"]
    assert [location["line"] for location in finding["locations"]] == [11]
