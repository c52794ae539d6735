"""Saved data from a stranger run no code and fill no memory."""

import dataclasses
import importlib
import struct
import tracemalloc
import zlib

import gymnasium
import pytest

import simd_client
from simd_client import ReplayFailed
from simd_client.core import saved_file, saving
from simd_client.core.call_log import CallLog, Entry
from simd_client.core.env_state import Envs
from simd_client.core.journal import Journal
from simd_client.core.saving import Saved
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.encoding import encode
from simd_client.wire.simd_pb2 import Layout

PLAIN = Saved("Own-v0", {"kwargs": {}}, False, [b""], [(False, None, 0)], {"kind": "env"})


def spec(entry_point="os:mkdir", **more):
    return {"simd_spec": {"id": "Own-v0", "entry_point": entry_point, "folder": "/elsewhere", "kwargs": {}, **more}}


def calling(op, *argument):
    return {"journals": [saving._pack_entries([Entry(op, *encode(argument))])]}


def logged(op, *argument):
    log = CallLog()
    log.add_entry(0, Entry(op, *encode(argument)))
    envs = Envs([Journal(log=CallLog())], log=log)
    return {"run": Saved.with_the_log(Recipe("Own-v0", ("",)), envs, {}, with_history=True).run}


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Own-v0", gymnasium.envs.registration.EnvSpec("Own-v0", "stateful:Workshop")
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"keywords": {"kwargs": spec()}},
        {"keywords": {"kwargs": spec("stateful:Workshop", vector_entry_point="os:mkdir")}},
        {"keywords": {"kwargs": {"simd_spec": 1}}},
        {"extras": {"each": [("Own-v0", spec(), None)]}},
        {"extras": {"tables": [({"id": "Own-v0", "kwargs": spec()}, "")]}},
        {"extras": {"tables": [({"factory": "os:mkdir"}, "")]}},
        {"extras": {"tables": [({"id": "Own-v0", "python": "/bin/sh"}, "")]}},
        calling(ops.SET, "spec.entry_point", "os:mkdir"),
        calling(ops.CALL, "unwrapped.spec.make", [], {}),
        calling(ops.CALL, "data.qpos.tofile", ["anywhere"], {}),
        calling(ops.CALL, "unwrapped.log_path.write_text", ["anything"], {}),
        logged(ops.CALL, "log_path.write_text", ["anything"], {}),
    ],
)
def test_whatever_names_code_needs_consent(registered, changes):
    with pytest.raises(ReplayFailed, match="allow_pickle=True"):
        simd_client.load(dataclasses.replace(PLAIN, **changes).to_bytes(), address="127.0.0.1:0")


def test_a_spec_that_the_program_has_registered_is_imported_from_its_own_folder(registered):
    saved = dataclasses.replace(
        PLAIN, keywords={"kwargs": spec("stateful:Workshop")}, **calling(ops.CALL, "unwrapped.set_task", [], {})
    )
    saved.require_no_code()
    folder = saved.keywords["kwargs"]["simd_spec"]["folder"]
    assert f"{folder}/stateful.py" == importlib.import_module("stateful").__file__


def test_an_id_with_its_module_does_without_the_saved_spec():
    saved = dataclasses.replace(PLAIN, env="stateful:Own-v0", keywords={"kwargs": spec()})
    saved.require_no_code()
    assert saved.keywords["kwargs"] == {}


def inflating(layout, megabytes):
    stream = zlib.compressobj(1)
    body = b"".join(
        [stream.compress(layout), *(stream.compress(bytes(10**6)) for _ in range(megabytes)), stream.flush()]
    )
    return b"simd journal\n" + struct.pack("<HIQI", 1, len(layout), len(body), zlib.crc32(body)) + body


@pytest.mark.parametrize(("size", "cause"), [(3 * 10**9, "over the limit of 1 GB"), (10, "does not end where")])
def test_data_that_inflate_are_refused_before_they_do(size, cause):
    data = inflating(Layout(kind=Layout.BYTES, size=size).SerializeToString(), 100)
    tracemalloc.start()
    try:
        with pytest.raises(ReplayFailed, match=cause):
            simd_client.load(data)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_file_over_the_limit_is_not_read_and_the_limit_can_be_moved(tmp_path, monkeypatch):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(8 * 10**9)
    with pytest.raises(ReplayFailed, match=r"8 GB.*SIMD_MAX_SAVED_SIZE"):
        saved_file.read(tmp_path / "huge")
    data = dataclasses.replace(PLAIN, env="x" * 3 * 10**6).to_bytes()
    assert len(Saved.from_bytes(data).env) == 3 * 10**6
    monkeypatch.setenv("SIMD_MAX_SAVED_SIZE", "2MB")
    with pytest.raises(ReplayFailed, match="over the limit of 2 MB"):
        Saved.from_bytes(data)
