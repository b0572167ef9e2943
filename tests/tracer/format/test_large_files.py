"""Files of several chunks: our quick ways to read them agree with h5py's, and notice damage."""

import math
import pickle
import shutil
import zlib

import h5py
import numpy as np
import pytest

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables, block_rows
from ranktrace._tracer.format.schema import TABLES
from ranktrace._tracer.format.vocabulary import Phase
from ranktrace._tracer.format.writing.writer import Writer

LAYOUT = '{"dtype":"float32","shape":[100]}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    writer, frozen = Writer(folder / "live"), np.ones(1, FINGERPRINT)
    for number in range(700):
        rows = np.zeros(count := number % 41, FINGERPRINT)
        rows["hash"] = random.integers(2**64, size=count, dtype=np.uint64)
        rows["norm"] = random.random(count) * (random.random(count) > 0.1)
        rows["nonfinite"] = random.random(count) < 0.02
        rows["sketch"] = random.standard_normal((count, 32))
        rows = np.concatenate([rows, frozen]) if count else rows
        names = [(f"tensor{at}", LAYOUT) for at in range(len(rows))]
        event = writer.add_event("backward", Phase.INSTANT, time_ns=number)
        writer.add_reading(event, "gradient", names, rows, f"Net{number % 2}")
        writer.commit()
    writer.close()
    compact(Tables(folder / "live"), folder / "rank0.h5", {})
    return folder


@pytest.fixture
def copy(folder, tmp_path):
    shutil.copy(folder / "rank0.h5", tmp_path)
    return tmp_path / "rank0.h5"


def everything(path):
    tables = Tables(path)
    return {name: tables.rows(name, 0, tables.length(name)).tobytes() for name in TABLES}


def test_plain_h5py_reads_what_we_do(folder):
    with h5py.File(folder / "rank0.h5") as file:
        assert len(file["fingerprints"]) > 2 * block_rows("fingerprints")
        plain = {name: file[name][:].tobytes() for name in TABLES}
    assert plain == everything(folder / "rank0.h5") == everything(folder / "live")


@pytest.mark.parametrize("rows", [block_rows("fingerprints"), 1000])
def test_we_read_what_plain_h5py_wrote(folder, copy, rows):
    with h5py.File(copy, "r+") as file:
        data = file.pop("fingerprints")[:]
        file.create_dataset("fingerprints", data=data, chunks=(rows,), shuffle=True, compression=1)
    assert everything(copy) == everything(folder / "live")


def test_digests_agree_with_the_fingerprints(folder):
    for reading in TraceFile(folder / "rank0.h5").readings():
        digest, norms, broken = reading.digest, reading.column("norm"), reading.column("nonfinite")
        hashes = dict(zip(digest.contents.keys, digest.hashes.tolist(), strict=True))
        assert hashes == reading.column("hash")
        assert digest.nonzero == {key for key, norm in norms.items() if norm}
        assert digest.nonfinite == {key for key, count in broken.items() if count}
        assert digest.norm == pytest.approx(math.hypot(*norms.values()), rel=1e-14)
        if norms:
            length = np.linalg.norm(reading.fingerprints()["sketch"])
            assert 0.5 < np.linalg.norm(digest.sketch) / length < 1.6


def test_a_flipped_bit_in_what_is_not_compressed_is_noticed(copy):
    with h5py.File(copy) as file:
        offset = file["fingerprints"].id.get_chunk_info(1).byte_offset + 1000
    data = bytearray(copy.read_bytes())
    data[offset] ^= 1
    copy.write_bytes(data)
    with pytest.raises(
        TraceError, match=r"rank0\.h5 cannot be read as a trace: a chunk is damaged"
    ):
        everything(copy)


@pytest.mark.parametrize("size", [100, 10**7])
def test_a_chunk_of_the_wrong_size_is_refused(copy, size):
    with h5py.File(copy, "r+") as file:
        file["fingerprints"].id.write_direct_chunk((0,), zlib.compress(bytes(size)))
    with pytest.raises(TraceError, match="a chunk has the wrong size"):
        everything(copy)


def test_a_worker_may_see_the_file_under_another_inode(folder, copy):
    sent = pickle.dumps(Tables(copy))
    shutil.copy(copy, copy.with_name("twin")).rename(copy)
    assert pickle.loads(sent).rows("events", 0, 700)["time_ns"].tolist() == list(range(700))
