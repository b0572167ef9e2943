"""Handle checkpoints and logs in the usual ways in the folder given, then print what is there."""

import errno
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

os.chdir(sys.argv[1])

logging.basicConfig(filename="train.log", format="%(message)s")
logging.warning("appended")

Path("last.pt.tmp").write_text("new weights")
os.replace("last.pt.tmp", "last.pt")

shutil.rmtree("checkpoint-1")
assert not os.path.exists("checkpoint-1/shards/0.bin")
os.makedirs("checkpoint-1/shards")
Path("checkpoint-1/shards/1.bin").write_text("new shard")

os.rename("checkpoint-2", "previous")
shutil.copytree("previous", "best")
os.remove("latest")
os.symlink("best", "latest")
Path("latest/through-link").write_text("via the new link")
os.link("train.log", "train.log.link")

with open("config.json", "r+") as config:
    config.write("[")
    assert config.name == "config.json"
os.truncate("config.json", 3)
os.chmod("config.json", 0o600)
with open("data/a.txt") as read_only:
    os.fchmod(read_only.fileno(), 0o640)
    os.utime(read_only.fileno(), (1, 2))
print(os.stat("data/a.txt").st_mtime)
with open("created", "w") as created, tempfile.TemporaryFile() as nameless:
    os.fchmod(created.fileno(), 0o604)
    os.fchmod(nameless.fileno(), 0o604)
os.lchown("created", -1, -1)

with tempfile.NamedTemporaryFile("w", delete=False) as staged:
    staged.write("from the temp dir")
os.rename(staged.name, "moved")
with tempfile.TemporaryDirectory(dir=".") as staging:
    Path(staging, "file").touch()

with sqlite3.connect("metrics.db") as database:
    database.execute("insert into loss values (2)")
database.close()
print(sqlite3.connect("metrics.db").execute("select * from loss").fetchall())

os.makedirs("runs/a")
os.chdir("runs/a")
assert os.getcwd() == os.path.realpath(os.path.join(sys.argv[1], "runs/a"))
child = "open('child', 'w').write(open('../../last.pt').read())"
subprocess.run([sys.executable, "-c", child], check=True)
os.chdir("../..")

for mistake in (
    lambda: open("train.log", "x"),  # noqa: SIM115
    lambda: Path("missing/file").touch(),
    lambda: Path("checkpoint-2/shards/0.bin").read_text(),
    lambda: os.mkdir("data"),
    lambda: os.rmdir("data"),
    lambda: os.remove("data"),
    lambda: os.remove("missing"),
    lambda: os.listdir("missing"),
    lambda: os.listdir("train.log"),
    lambda: os.stat("train.log/"),
    lambda: os.rename("best", "data"),
):
    try:
        mistake()
    except OSError as error:
        print(errno.errorcode[error.errno])

for path in sorted(Path().rglob("*")):
    readable = path.is_file() and path.suffix != ".db"
    print(path, oct(path.lstat().st_mode), path.read_text() if readable else "")
