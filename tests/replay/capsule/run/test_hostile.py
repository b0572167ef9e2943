"""A damaged or crafted capsule gives one message, and harms neither `trace` nor the machine."""

import shutil
import socket
import sys
import zlib

import h5py
import numpy as np
import pytest

from ranktrace._replay.capsule import allowed_ops
from ranktrace._tracer.format.capsule_file import is_capsule, seal, write_capsule
from ranktrace._tracer.format.errors import TraceError
from tests import commands
from tests.replay.capsule.support import SAMPLE, crafting, entries
from tests.stress.capsules import fuzz, watched_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.h5"


def refusal(run, path, **options):
    with pytest.raises(TraceError) as caught:
        run(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_capsule_is_told_from_other_files(path, tmp_path):
    path.write_bytes(b"\0" * 40 + SAMPLE.read_bytes()[40:])
    assert is_capsule(SAMPLE)
    assert is_capsule(path)  # so that libhdf5 never opens it inside `trace`
    assert not any(map(is_capsule, [SAMPLE.parent / "sample-v1/rank0.h5", tmp_path, path / "no"]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:10], "does not begin as one does"),
        (lambda data: data[:-1], "it is cut short"),
        (lambda data: data + b"\0", "fails its checksum"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "fails its checksum"),
        (lambda data: data[:20] + b"\2" + data[21:], "version 2.*upgrade ranktrace"),
    ],
)
def test_damage_is_found_before_anything_is_parsed(run, path, spoil, message):
    path.write_bytes(spoil(SAMPLE.read_bytes()))
    with pytest.raises(TraceError, match=message):
        run(path)


@pytest.mark.parametrize(
    "trick", ["link", "external", "chunked", "huge", "unwritten", "strings", "missing"]
)
def test_hdf5s_own_tricks_are_refused(run, path, tmp_path, trick):
    shutil.copy(SAMPLE, path)
    (secret := tmp_path / "secret").write_bytes(b"secret")
    with h5py.File(path, "r+") as file:
        del file["data"]
        if trick == "link":
            file["data"] = h5py.ExternalLink(SAMPLE, "data")
        elif trick != "missing":
            options = {
                "external": {"shape": (6,), "dtype": "u1", "external": [(secret, 0, 6)]},
                "chunked": {"data": np.zeros(1 << 20, "u1"), "compression": "gzip"},
                "huge": {"shape": (1 << 43,), "dtype": "u1"},
                "unwritten": {"shape": (15168,), "dtype": "u1"},
                "strings": {"data": ["text"]},
            }
            file.create_dataset("data", **options[trick])
    seal(path)
    assert "is not a valid capsule" in refusal(run, path)


@pytest.mark.parametrize(
    "index", [b"", b"\xff", b"[" * 100_000, b"[]", b'{"step": 1}', b"9" * 9999]
)
def test_an_index_that_is_none_is_refused(run, path, index):
    write_capsule(path, index, np.zeros(0), [])
    assert "is not a valid capsule" in refusal(run, path)


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten._print.default",
        "aten.set_.source_Storage",
        "aten.as_strided_copy.default",
        "aten.resize_.default",
        "aten.save.default",
        "c10d.send.default",
        "os.system.default",
        "aten.add.Tensor.__class__",
        "aten.add.Tensor\n",
    ],
)
def test_only_listed_ops_run(run, path, name):
    with crafting(SAMPLE, path) as parts:
        entries(parts.index, "op")[0]["name"] = name
    assert "which a capsule may not run" in refusal(run, path)


@pytest.mark.parametrize("name", ["aten.mul.left_t", "aten.add.__class__", "aten.add.op"])
def test_only_kernels_are_found_under_a_listed_name(run, path, name):
    with crafting(SAMPLE, path) as parts:
        entries(parts.index, "op")[0]["name"] = name
    assert f"{name} does not exist" in refusal(run, path)


def test_no_listed_op_takes_a_storage_an_object_or_a_file():
    import torch

    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    names = (name if name.count(".") == 2 else f"{name}.default" for name in names)
    listed = [name.split(".") for name in names if allowed_ops.is_allowed(name)]
    schemas = [getattr(getattr(torch.ops.aten, op), overload)._schema for _, op, overload in listed]
    arguments = [argument for schema in schemas for argument in schema.arguments]
    assert len(schemas) > 1000
    assert not [a for a in arguments if "Storage" in str(a.type) or "__torch__" in str(a.type)]
    assert not [a for a in arguments if "file" in a.name or a.name == "storage_offset"]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (0, 10**6, "a storage that does not exist"),
        (0, -1, "a storage that does not exist"),
        (1, "object", "unknown dtype"),
        (2, 1 << 20, "reaches beyond its storage"),
        (2, -4, "impossible shape, stride or offset"),
        (2, 1, "impossible shape, stride or offset"),
        (3, [17, 8], "reaches beyond its storage"),
        (3, [2**62, 2**62], "impossible shape, stride or offset"),
        (3, [2**64, 8], "wrong type or an impossible value"),
        (4, [2**61, 1], "reaches beyond its storage"),
        (4, [-8, 1], "impossible shape, stride or offset"),
    ],
)
def test_a_view_stays_inside_its_storage(run, path, field, value, message):
    with crafting(SAMPLE, path) as parts:
        next(view for view in parts.index["views"] if view[3] == [16, 8])[field] = value
    assert message in refusal(run, path)


@pytest.mark.parametrize(
    ("name", "op", "position"),
    [
        ("batchnorm", "max_pool2d_with_indices_backward", 7),
        ("batchnorm", "native_batch_norm.", 3),
        ("gpt2", "embedding_dense_backward", 1),
        ("fused", "_fused_adamw_", 2),
    ],
)
def test_kernels_that_trust_their_caller_are_guarded(taped, run, path, name, op, position):
    with crafting(taped(name), path) as parts:
        index = parts.index
        call = entries(index, "op", op)[0]
        argument = call["args"][position]
        argument = argument[0] if isinstance(argument, list) else argument
        view = index["views"][argument["view"]]
        if view[1] == "int64":
            fill = {**call, "name": "aten.fill_.Scalar", "args": [argument, 10**9], "outputs": []}
            index["entries"].insert(index["entries"].index(call), fill)
        else:
            index["views"].append([*view[:3], [1], [1]])
            argument["view"] = len(index["views"]) - 1
    assert "an index or a size that is out of bounds" in refusal(run, path)


def test_memory_is_limited(run, path):
    with crafting(SAMPLE, path) as parts:
        parts.index["storages"][0][1] = 1 << 50
    assert "TB of memory" in refusal(run, path)
    with crafting(SAMPLE, path) as parts:
        entries(parts.index, "op", "aten.randn")[0]["args"][0] = [1 << 30]  # 4 GB, not declared
    assert "allocate" in refusal(run, path)


def test_deflated_data_cannot_swell(run, path):
    with crafting(SAMPLE, path) as parts:
        bomb = zlib.compress(bytes(1 << 24))
        entries(parts.index, "load")[0]["blob"] = [len(parts.data), len(bomb), True]
        parts.data += bomb
    assert "has the wrong size" in refusal(run, path)


def test_an_op_that_never_ends_is_stopped(run, path):
    with crafting(SAMPLE, path) as parts:
        parts.index["views"].append([0, "float32", 0, [1 << 19, 1 << 19], [0, 0]])
        endless = {"name": "aten.prod.default", "args": [{"view": len(parts.index["views"]) - 1}]}
        entries(parts.index, "op")[0].update(endless, kwargs={})
    assert "(aten.prod.default) took far longer" in refusal(run, path, seconds_per_op=0.5)


def test_a_crash_inside_a_kernel_is_contained(run, path):
    with crafting(SAMPLE, path) as parts:
        index = parts.index
        index["views"].append([0, "int64", 0, [1], [1]])
        least, op = {"view": len(index["views"]) - 1}, entries(index, "op")[0]
        plain = {"kind": "op", "site": op["site"], "settings": op["settings"]}
        index["entries"][:0] = [  # x86 traps on this quotient
            {**plain, "name": "aten.fill_.Scalar", "args": [least, -(2**63)]},
            {
                **plain,
                "name": "aten.div.Scalar_mode",
                "args": [least, -1],
                "kwargs": {"rounding_mode": "trunc"},
            },
        ]
    try:
        run(path)
    except TraceError as error:
        assert "entry 1 (aten.div.Scalar_mode) crashed with SIGFPE" in str(error)  # noqa: PT017
    else:
        pytest.skip("this processor or this torch does not trap")


def test_a_capsule_that_compares_nothing_is_not_exact(run, path):
    with crafting(SAMPLE, path) as parts:
        parts.index["entries"] = entries(parts.index, "load")
    assert "holds no op" in refusal(run, path)
    with crafting(SAMPLE, path) as parts:
        parts.index["entries"] = [entries(parts.index, "op")[0] | {"outputs": []}]
    assert "holds no result" in refusal(run, path)


def test_the_process_can_neither_write_nor_connect(tmp_path):
    program = """
import socket, sys
from ranktrace._replay.capsule.run.landlock import confine_this_process
print(confine_this_process())
for attempt in (lambda: open("new", "w"), lambda: socket.socket().connect(("127.0.0.1", port))):
    port = int(sys.argv[1])
    try:
        attempt()
    except PermissionError:
        print("refused")
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = commands.run(sys.executable, "-c", program, server.getsockname()[1], cwd=tmp_path)
    if done.stdout.startswith("False"):
        pytest.skip("this kernel has no Landlock")
    from ranktrace._replay.sandbox.launcher import rulesets

    knows_ports = rulesets.abi_version() >= rulesets.ABI_WITH_TCP
    assert done.stdout.split() == ["True", "refused", *["refused"] * knows_ports]


def test_a_seeded_fuzz(run, tmp_path):
    tally, failures = fuzz(run, SAMPLE, tmp_path, range(50))
    assert failures == {}
    assert tally["refused"] > 25
    assert tally["exact"] + tally["not exact"] > 5


def test_the_fuzzer_would_notice_a_look_at_another_file(tmp_path):
    with watched_file(tmp_path / "secret") as openings:
        assert not openings
        (tmp_path / "secret").read_bytes()
        assert openings
