"""The commands, pointed at several hosts."""

import json

import pytest
from PIL import Image

from simd.cli.instances import Hosts
from simd_client import SimdError
from tests.client.placement.checks import COUNTER

CONFIGS = [{"resources": {"memory": "1GB"}}, {"resources": {"memory": "2GB"}}]


@pytest.fixture
def simd(fleet, dead_address):
    addresses = ",".join([fleet[0].address, dead_address, fleet[1].address])
    return lambda *args: fleet[0].cli(*args, env={**fleet[0].client_environ, "SIMD_ADDRESS": addresses})


@pytest.fixture
def ids(fleet):
    return [daemon.admin.spawn(COUNTER, render_mode="rgb_array")[0]["id"] for daemon in fleet]


def row_of(output, text):
    return next(line for line in output.splitlines() if text in line)


def test_ps_status_and_top_show_every_host(fleet, simd, ids, dead_address):
    names = [daemon.address.removeprefix("http://") for daemon in fleet]
    ps, status, top = simd("ps"), simd("status"), simd("top")
    for result in (ps, top):
        assert result.returncode == 0
        assert [row_of(result.stdout, instance_id).split()[0] for instance_id in ids] == names
    for result in (status, top):
        assert "unreachable" in row_of(result.stdout, dead_address)
        assert "2 GB" in row_of(result.stdout, names[1]) and "3 GB" in row_of(result.stdout, "Total")
    assert f"skipping http://{dead_address}" in ps.stderr


def test_json_names_each_host_and_those_that_do_not_answer(fleet, simd, ids, dead_address):
    ps, status = (json.loads(simd(command, "--json").stdout) for command in ("ps", "status"))
    assert [(i["host"], i["id"]) for i in ps["instances"]] == list(zip(fleet.keywords["address"], ids))
    assert [(h["host"], h["daemon"]["pid"]) for h in status["hosts"]] == [(d.address, d.pid) for d in fleet]
    for answer in (ps, status):
        assert [entry["host"] for entry in answer["unreachable"]] == [f"http://{dead_address}"]


def test_commands_find_an_id_on_any_host(fleet, simd, ids, tmp_path):
    assert simd("logs", ids[1][:6]).returncode == 0
    assert simd("snapshot", ids[1], tmp_path / "frame.png").returncode == 0
    assert Image.open(tmp_path / "frame.png").size == (16, 16)
    [restarted] = json.loads(simd("restart", ids[1], "--json").stdout)["instances"]
    assert (restarted["host"], restarted["generation"]) == (fleet[1].address, 2)
    killed = simd("kill", *ids, "nothing")
    assert killed.returncode == 1 and "no instance at" in killed.stderr
    assert not any(daemon.admin.instances() for daemon in fleet)


def test_a_prefix_that_fits_on_two_hosts_is_refused(fleet, monkeypatch):
    monkeypatch.setenv("SIMD_TOKEN", fleet[0].token)
    hosts = Hosts(",".join(fleet.keywords["address"]))
    # Real ids are random, so two with the same start would take dozens of instances.
    for admin, instance_id in zip(hosts.admins, ("ab01", "ab02")):
        monkeypatch.setattr(admin, "instances", lambda all, id_=instance_id: [{"id": id_, "state": "ready"}])
    with pytest.raises(SimdError, match=f"any of ab01 at {fleet[0].address}, ab02 at {fleet[1].address}"):
        hosts.holder_of("ab")
    assert hosts.holder_of("ab02").address == fleet[1].address


def test_spawn_takes_the_host_with_most_room(fleet, simd):
    [instance] = json.loads(simd("spawn", COUNTER, "--json").stdout)["instances"]
    assert instance["host"] == fleet[1].address and fleet[1].admin.instance(instance["id"])


@pytest.mark.parametrize(("address", "message"), [("{0},http://{0}", "none of the 2 hosts"), ("ray", "a Ray cluster")])
def test_a_command_with_no_usable_host_fails_and_says_why(fleet, dead_address, address, message):
    result = fleet[0].cli("ps", "--address", address.format(dead_address))
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
