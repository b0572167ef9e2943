"""Each kind of mistake in the settings gets one message, which names the key and the cause."""

import pytest

from ranktrace._analyzer.check.config_file import load_config
from ranktrace._tracer.format.errors import TraceError

TEXTS = "must be a list of texts in quotes, not"
WHOLE_NUMBER = "'micro-batches' must be a whole number from 1 up, not"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("Select = []", "there is no key 'Select'; did you mean 'select'?"),
        ('select = ["sync", 3]', f"'select' {TEXTS} ['sync', 3]"),
        ("select = 2024-01-01", f"'select' {TEXTS} datetime.date(2024, 1, 1)"),
        ('select = "snyc"', "there is no rule 'snyc'; did you mean 'sync'?"),
        ('severity = "info"', "'severity' must be a table, not 'info'"),
        ('[severity]\nsnyc = "info"', "there is no rule 'snyc'; did you mean 'sync'?"),
        ('[severity]\nsync = ["info"]', "there is no severity '['info']'; did you mean 'info'?"),
        ("expect = 3", "'expect' must be a table, not 3"),
        ("[expect]\nfrozen = true", f"'frozen' {TEXTS} True"),
        ("[expect]\nmicro-batches = 0", f"{WHOLE_NUMBER} 0"),
        ("[expect]\nmicro-batches = 2.0", f"{WHOLE_NUMBER} 2.0"),
        ("[expect]\nmicro-batches = true", f"{WHOLE_NUMBER} True"),
        ("overrides = [3]", "'overrides' must be a table, not 3"),
        ("[[overrides]]\n[[overrides]]\ntensors = [1]", f"'tensors' {TEXTS} [1]"),
        ("[[overrides]]\ntensor = []", "there is no key 'tensor'; did you mean 'tensors'?"),
        ("[[overrides]]\nseverity = 1", "'severity' must be a table, not 1"),
        ("[tool]\ntrace = 3", "the settings must be a table, not 3"),
    ],
)
def test_a_mistake_is_named(tmp_path, settings, message):
    file = tmp_path / "trace.toml"
    file.write_text(settings)
    with pytest.raises(TraceError) as raised:
        load_config(file)
    assert str(raised.value) == f"{file}: {message}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_files_load_as_editors_save_them(tmp_path, encoding):
    file = tmp_path / "trace.toml"
    file.write_bytes('# réglages\r\nselect = "sync"\r\n'.encode(encoding))
    assert load_config(file).select == ["sync"]
