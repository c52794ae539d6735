"""The REST API from Python. Answers are the JSON objects that docs/reference.md#the-rest-api describes."""

from __future__ import annotations

from typing import Any, Dict
from urllib.parse import quote, urlencode

from simd_client.daemons import autostart
from simd_client.daemons.address import is_unset, list_addresses
from simd_client.daemons.host import Host
from simd_client.daemons.rest import TIMEOUT_SECONDS
from simd_client.making.recipe import Recipe

Json = Dict[str, Any]


def instance_path(instance_id: str, tail: str = "") -> str:
    return f"/v1/instances/{quote(instance_id, safe='') or '%20'}{tail}"


class Admin:
    """Manages one daemon. Wherever an instance id is asked for, a unique prefix will do."""

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        ca_file: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        """Of several addresses it takes the first. `timeout` bounds the calls that only read."""
        self._timeout = timeout
        own = autostart.current() if is_unset(address) else None
        self._host = Host(*own) if own else Host(list_addresses(address)[0], token, ca_file)
        self.address = str(self._host.address)

    def status(self) -> Json:
        return dict(self._get("/v1/status"))

    def envs(self) -> list[Json]:
        return list(self._get("/v1/envs")["envs"])

    def instances(self, all: bool = False) -> list[Json]:
        """The live instances, and with `all` the recently ended ones too."""
        return list(self._get("/v1/instances" + ("?all=true" if all else ""))["instances"])

    def instance(self, instance_id: str) -> Json:
        return dict(self._get(instance_path(instance_id)))

    def spawn(self, env: str, count: int = 1, **keywords: Any) -> list[Json]:
        """Starts instances that stay until they are killed. Keywords are as for `make`."""
        request = Recipe.from_keywords(env, keywords).spawn_request(count)
        if "code" in request:
            raise TypeError("spawn() takes a name and plain data; a callable lasts only as long as its env, see make()")
        return list(self._host.request("POST", "/v1/instances", request, patient=True)["instances"])

    def restart(self, instance_id: str) -> Json:
        return dict(self._host.request("POST", instance_path(instance_id, "/restart"), patient=True))

    def kill(self, instance_id: str) -> Json:
        return dict(self._host.request("DELETE", instance_path(instance_id), patient=True))

    def kill_trainer(self, trainer_id: str) -> list[Json]:
        """Ends all the live instances whose `trainer` has this id, given in full."""
        path = f"/v1/trainers/{quote(trainer_id, safe='') or '%20'}"
        return list(self._host.request("DELETE", path, patient=True)["instances"])

    def events(self, limit: int = 100, faults: bool = False, instance: str = "", trainer: str = "") -> list[Json]:
        """Newest first, with those from before the daemon last started."""
        query = urlencode({"limit": limit, "faults": faults, "instance": instance, "trainer": trainer})
        return list(self._get(f"/v1/events?{query}")["events"])

    def logs(self, instance_id: str) -> str:
        return self.read_log(instance_id)[0]

    def read_log(self, instance_id: str, offset: int = 0) -> tuple[str, int]:
        """The log from `offset` on, and the offset at which to go on reading."""
        answer = self._get(instance_path(instance_id, f"/logs?offset={offset}"))
        return answer["text"], answer["next_offset"]

    def frame(self, instance_id: str) -> bytes:
        """The instance's current picture, as a PNG file."""
        return bytes(self._host.request("GET", instance_path(instance_id, "/frame"), patient=True))

    def _get(self, path: str) -> Any:
        with self._host.connect(self._timeout) as connection:
            return connection.request("GET", path)
