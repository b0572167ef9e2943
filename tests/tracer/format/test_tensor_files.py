import zlib

import numpy as np

from ranktrace._tracer.format.hdf5.file_image import PIECE_BYTES, FileImage
from ranktrace._tracer.format.tensor_files import checksum_rows


def test_checksumming_a_large_tensor_shows_progress():
    """Or the seconds that a large snapshot takes would pass for a stalled folder."""
    data, before = bytes(range(256)) * (PIECE_BYTES // 100), FileImage.pieces_written
    rows = np.frombuffer(checksum_rows([(8, memoryview(data))]), "<u8")
    assert rows.tolist() == [8, zlib.crc32(data)]
    assert FileImage.pieces_written - before >= 3
