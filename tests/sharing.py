"""Looks for planted words in everything that a file holds."""

import shutil

import h5py
import pyarrow.parquet


def all_bytes(path):
    """Of a file or a folder: names, raw bytes, and tables as they are once decompressed."""
    found = [path.name.encode()]
    if path.is_dir():
        return b"\n".join([*found, *map(all_bytes, path.iterdir())])
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            file.visititems(
                lambda name, item: found.append(
                    item[()].tobytes() if isinstance(item, h5py.Dataset) else name.encode()
                )
            )
    elif path.suffix == ".parquet":
        found.append(repr(pyarrow.parquet.read_table(path).to_pydict()).encode())
    return b"\n".join([*found, path.read_bytes()])


def unpacked(archive):
    folder = archive.with_name(f"{archive.name}.unpacked")
    shutil.unpack_archive(
        archive, folder, **({} if archive.suffix == ".zip" else {"filter": "data"})
    )
    (run,) = folder.iterdir()
    return run
