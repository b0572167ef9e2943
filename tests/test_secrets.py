"""Secrets are planted in a real job, and looked for in all that comes of it."""

import json
import shutil
import stat

import pytest

from tests.commands import PROGRAMS, trace
from tests.conftest import once
from tests.sharing import all_bytes, unpacked

TOKEN, PASSWORD, WRAPPED, KEY, CACHE = SECRETS = [f"plant{n}Zq81mVx0" for n in range(5)]
# The script gets the wrapper's password under no name at all.
WRAPPER = 'exec python train.py --hub-token "$2" --data "$3" --max-tokens 512 "${1#*=}"'
COMMAND = [
    *("sh", "job.sh", f"--password={WRAPPED}", f"--token={TOKEN}", f"s3://me:{PASSWORD}@bucket")
]
VARIABLES = {"SERVICE_API_KEY": KEY, "TORCHINDUCTOR_REDIS_URL": f"redis://:{CACHE}@localhost"}


@pytest.fixture(scope="module")
def job(shared_folder):
    def work(folder):
        shutil.copy(PROGRAMS / "secretive.py", folder / "train.py")
        (folder / "job.sh").write_text(WRAPPER.replace("$2", "${2#*=}"))
        options = ["-o", "run", "--snapshot-every", 4, "--keep", "optimizer"]
        return trace("record", *options, "--", *COMMAND, cwd=folder, **VARIABLES)

    return once(shared_folder / "secretive", work)


def leaks(*outputs):
    data = b"".join(each.encode() if isinstance(each, str) else all_bytes(each) for each in outputs)
    return [secret for secret in SECRETS if secret.encode() in data]


def test_no_secret_reaches_a_trace_or_what_is_made_of_it(job, cli, tmp_path):
    run = job.folder / "run"
    assert leaks(job.stderr) == SECRETS[:4]  # the script's own output passes through
    assert list(run.glob("rank0.tensors/snapshot-*.h5"))
    shown = json.loads(cli("show", run, "--format", "json").out)
    assert shown["command"][2:] == [
        *("--password=REDACTED_PASSWORD", "--token=REDACTED_TOKEN"),
        "s3://me:REDACTED_PASSWORD_2@bucket",
    ]
    assert "max_tokens=512, unnamed='REDACTED_PASSWORD'" in shown["exception"]["message"]
    assert b"logging in with REDACTED_SERVICE_API_KEY" in all_bytes(run)
    for words in (
        ["report"],
        ["export"],
        ["export", "-o", "t.json"],
        ["pack", "--tensors", "--source"],
    ):
        assert cli(*words, run).status == 0
    unpacked(tmp_path / "run.tar.gz")
    assert leaks(run, tmp_path, cli("check", run).out) == []


def test_its_owner_replays_it_exactly(job, shared_folder, tmp_path):
    options = ["--step", 7, "-o", "again", "--save", "step.h5", "--format", "json"]
    done = trace("replay", job.folder / "run", *options, cwd=tmp_path)
    answer = json.loads(done.stdout)
    assert (answer["exact"], answer["fallbacks"]) == (True, []), done.stdout
    assert leaks(tmp_path, done.stdout, done.stderr) == []
    (kept,) = [
        path for path in (shared_folder / "state/ranktrace/secrets").iterdir() if leaks(path)
    ]
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert KEY not in leaks(kept)  # it was on no command line
