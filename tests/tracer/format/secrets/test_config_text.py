"""Values and secrets in YAML, JSON and TOML, checked against the real parsers."""

import json
import tomllib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ranktrace._tracer.format.secrets.config_changes import config_changes
from ranktrace._tracer.format.secrets.config_secrets import (
    config_hash,
    with_secrets,
    without_secrets,
)
from ranktrace._tracer.format.secrets.config_values import values_by_key, values_in
from ranktrace._tracer.format.secrets.redaction import Secrets
from ranktrace._tracer.launch.startup.config_filter import holds_settings, may_be_config

PARSERS = {"c.yaml": yaml.safe_load, "c.json": json.loads, "c.toml": tomllib.loads}
WITH_A_SECRET = [
    ("c.yaml", "password: hunter\nlr: 0.1\n"),
    ("c.yaml", "db:\r\n  password: 'hunter # two'  # ours\r\nlr: 0.1\r\n"),
    ("c.yaml", "password:\n  hunter\nlr: 0.1\n"),
    ("c.yaml", "password: my hunter\n  hunter again\nlr: 0.1\n"),
    ("c.yaml", "private_key: |\n  hunter\n\n  hunter\nlr: 0.1\n"),
    ("c.yaml", "password: &shared !!str hunter\nother: *shared\nlr: 0.1\n"),
    ("c.yaml", "shared: &ours hunter\ndb:\n  password: *ours\nlr: 0.1\n"),
    ("c.yaml", "webhook_url: https://chat.example/bot/hunter\nlr: 0.1\n"),
    ("c.yaml", "wandb:\n  project: it's mine\n  key: hunter\nlr: 0.1\n"),
    ("c.yaml", "db: {user: me, password: hunter}\nlr: 0.1\n"),
    ("c.yaml", "api_keys:\n- hunter\n- hunter2\nlr: 0.1\n"),
    ("c.yaml", "secrets:\n  openai: hunter\nlr: 0.1\n"),
    ("c.yaml", "env:\n  - name: HF_TOKEN\n    value: hunter\nlr: 0.1\n"),
    ("c.yaml", "args: [--password, hunter]\nlr: 0.1\n"),
    ("c.yaml", "password: ${oc.env:PASSWORD,hunter}\nlr: 0.1\n"),
    ("c.yaml", "# password: hunter\nlr: 0.1\n"),
    ("c.yaml", "lr: 0.1  # password: hunter\n"),
    ("c.yaml", "pwd: hunter\nlr: 0.1\n"),
    ("c.yaml", "secret_key: /hunter/x7\nlr: 0.1\n"),
    ("c.yaml", f"wandb: hunter{'3f9a' * 8}\nlr: 0.1\n"),
    ("c.yaml", f"notify: 123456789:AAhunter{'x1y' * 9}\nlr: 0.1\n"),
    ("c.yaml", "url: postgres://me:hunter@db/x\nlr: 0.1\n"),
    ("c.yaml", "\ufeffpassword: hunter\nlr: 0.1\n"),
    ("c.json", '{"hub":{"accessToken":"a\\"hunter"},"lr":0.1}'),
    ("c.json", '{"password"\n :\n "hunter", "lr": 0.1}'),
    ("c.json", '{"password": "[hunter]", "lr": 0.1}'),
    ("c.toml", 'lr = 0.1\n[wandb]\nkey = "hunter"\n'),
    ("c.toml", "lr = 0.1\ndb.password   = '''\nhunter\n'''\n"),
    ("c.toml", "dir = 'C:\\'\nlr = 0.1\ndb = { user = 'me', passwd = 'hunter' }\n"),
]


@pytest.mark.parametrize(("file", "text"), WITH_A_SECRET)
def test_a_secret_goes_and_comes_back_from_an_edited_file(file, text):
    hidden, parse = without_secrets(text, file, Secrets()), PARSERS[file]
    assert "hunter" not in hidden
    assert parse(hidden)["lr"] == 0.1
    restored, lacking = with_secrets(hidden, file, text.replace("0.1", "0.3"), {})
    assert (parse(restored), lacking) == (parse(text), [])
    assert config_hash(text, file) == config_hash(text.replace("hunter", "gather"), file)
    assert config_hash(text, file) != config_hash(text.replace("0.1", "0.3"), file)


def test_a_secret_that_is_gone_is_reported_unless_it_is_given():
    hidden = without_secrets("password: hunter\n", "c.yaml", Secrets())
    assert with_secrets(hidden, "c.yaml", "lr: 1\n", {})[1] == ["REDACTED_PASSWORD"]
    given_one = {"REDACTED_PASSWORD": "hunter"}
    assert with_secrets(hidden, "c.yaml", "", given_one) == ("password: hunter\n", [])


def test_settings_that_only_sound_secret_stay():
    text = (
        "max_tokens: 100000000000\npad_token: <pad>\ntokenizer: gpt2\nspecial_tokens: [a, b]\n"
        "token: {dim: 1024, kind: learned}\nkey: accuracy\nhf_token: null\n"
        "pwd: /home/me/project\nwandb: offline\nrevision: 3f9a3f9a3f9a3f9a3f9a3f9a3f9a\n"
        "api_key: ${oc.env:KEY}\ntoken_file: /run/token\nmonitor_keys: [loss, accuracy]\n"
    )
    assert without_secrets(text, "c.yaml", Secrets()) == text


NAMES = st.text("abc_", min_size=1, max_size=4)
LEAVES = st.integers() | st.lists(st.integers(), min_size=1, max_size=3)
TREES = st.recursive(LEAVES, lambda inner: st.dictionaries(NAMES, inner, min_size=1), max_leaves=8)


def flat(tree, prefix=()):
    if not isinstance(tree, dict):
        return {".".join(prefix): list(map(str, tree if isinstance(tree, list) else [tree]))}
    return {k: v for name, item in tree.items() for k, v in flat(item, (*prefix, name)).items()}


@given(st.dictionaries(NAMES, TREES, min_size=1, max_size=4))
def test_every_value_is_found_under_its_keys(tree):
    for style in (True, False, None):
        assert values_by_key(yaml.dump(tree, default_flow_style=style), "c.yaml") == flat(tree)
    for layout in ({"indent": 2}, {"separators": (",", ":")}):
        assert values_by_key(json.dumps(tree, **layout), "c.json") == flat(tree)


@given(st.text("a:=-|#,[]{}\"'\\$ \t\r\n\x1c\ufeff", max_size=30), st.sampled_from(list(PARSERS)))
def test_any_text_is_scanned_to_its_end(text, file):
    assert all(text[each.start : each.stop] == each.text for each in values_in(text, file))


def test_changes_go_by_key_and_not_by_layout():
    before = "[optim]\nlr = 0.1 # tuned\nbetas = [\n  0.9,\n  0.99,\n]\nold = 1\n"
    after = "[optim]\nbetas = [0.9, 0.99]\nlr = 0.3\n"
    assert config_changes(before, after, "c.toml") == [
        ("optim.lr", "0.1", "0.3"),
        ("optim.old", "1", None),
    ]


@pytest.mark.parametrize(
    ("path", "is_kept"),
    [
        ("/home/me/.work/conf/model/small.yaml", True),
        ("/home/me/.work/token_classification.yaml", True),
        ("/shared/models/llama/config.json", True),
        ("/shared/models/llama/tokenizer_config.json", False),
        ("/home/me/.work/secrets.toml", False),
        ("/home/me/.work/gcp-key.json", False),
        ("/home/me/.work/pyproject.toml", False),
        ("/home/me/.work/out/checkpoint-500/config.json", False),
        ("/home/me/.docker/config.json", False),
        ("/opt/lib/site-packages/hydra/conf/default.yaml", False),
        ("/etc/tool.yaml", False),
    ],
)
def test_which_paths_are_configuration(path, is_kept):
    assert may_be_config(path, "/home/me/.work") == is_kept


@pytest.mark.parametrize(
    "text",
    [
        '[{"text": "a"}]',
        '{"text": "a"}\n{"text": "b"}\n',
        json.dumps({"train": [{"text": "a", "label": 1}] * 10}),
        json.dumps({"x": [[0.5] * 8] * 16}),
        json.dumps({f"word{number}": number for number in range(1000)}),
        '{"type": "service_account"}',
    ],
    ids=["list", "lines", "records", "table", "vocabulary", "credentials"],
)
def test_data_and_credentials_in_json_are_no_settings(text):
    assert not holds_settings(text, "file.json")
    assert holds_settings(json.dumps({"layers": [{"size": 8}] * 4, "lr": 0.1}), "file.json")
