"""The stand-in's `controller` module. It looks for Webots as each release's library does, and exits as abruptly."""

import contextlib
import hashlib
import json
import os
import signal
import socket
import sys
from pathlib import Path
from urllib.parse import quote

HOME = os.environ["WEBOTS_HOME"]
RELEASE = Path(HOME, "resources/version.txt").read_text()[:6]
_stream = None


def _newest(folders):
    return max(folders, key=lambda folder: folder.stat().st_mtime)


def _address_by_pid(tmp):
    if os.environ.get("WEBOTS_SERVER"):
        return os.environ["WEBOTS_SERVER"]
    pid = os.environ.get("WEBOTS_PID", "")
    if os.environ.get("WEBOTS_TMP_PATH"):
        folder = Path(os.environ["WEBOTS_TMP_PATH"])
    else:
        folder = tmp / f"webots-{pid}" if pid and RELEASE < "R2021a" else _newest(tmp.glob(f"webots-{pid}*"))
    return (folder / "WEBOTS_SERVER").read_text()


def _address():
    tmp = Path(os.environ.get("WEBOTS_TMPDIR") or "/tmp")
    if RELEASE < "R2022b":
        return _address_by_pid(tmp)
    port, _, robot = os.environ["WEBOTS_CONTROLLER_URL"].replace("ipc://", "").partition("/")
    if RELEASE < "R2023b":
        return f"{tmp}/webots-{port}/ipc/{robot}/extern"
    tmp = Path(os.environ["HOME"], "snap/webots/common/tmp") if "/snap/webots" in HOME else Path("/tmp")
    folder = tmp / "webots" / (os.environ.get("USER") or os.environ.get("USERNAME") or "default") / port
    name, room = quote(robot, safe=""), max(91 - len(f"{folder}/ipc//extern"), 4) // 2 * 2
    if len(name) > room:
        name = hashlib.sha1(name.encode()).hexdigest()[:room]
    return f"{folder}/ipc/{name}/extern"


def _connect():
    """The original retries for a minute. Giving up at once shows a launcher that starts its worker too soon."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(_address())
    except (OSError, KeyError, ValueError) as error:
        print(f"Cannot connect to Webots instance ({error!r}). Giving up...", file=sys.stderr, flush=True)
        os._exit(1)
    return connection.makefile("rwb")


# What the C library keeps in globals.
_state, _dismissed = {}, []
_request = {"writes": [], "reset": False, "reload": False, "camera": 0}


def _step(milliseconds):
    if _dismissed:
        os._exit(0)
    try:
        _stream.write(json.dumps({**_request, "milliseconds": milliseconds}).encode() + b"\n")
        with contextlib.suppress(BrokenPipeError):  # A parting word may be waiting.
            _stream.flush()
        reply = json.loads(_stream.readline())
    except (OSError, ValueError):
        os._exit(1)
    _request.update(writes=[], reset=False)
    if reply is None:
        _dismissed.append(True)
        return -1
    _state.update(reply)
    return 0


class Field:
    def __init__(self, node, name):
        self._node, self._name = node, name

    def getSFVec3f(self):
        return list(_state["nodes"][self._node][self._name])

    def setSFVec3f(self, value):
        _request["writes"].append([self._node, self._name, [float(number) for number in value]])

    getSFRotation, setSFRotation = getSFVec3f, setSFVec3f

    def setSFInt32(self, value):
        assert 0 <= value < 2**31
        _request["writes"].append([self._node, self._name, value])

    def getMFNode(self, index):
        return Node(["WorldInfo", "Viewpoint"][index])


class Node:
    def __init__(self, name):
        self._name = name

    def getField(self, name):
        known = name in ("children", "randomSeed") or name in _state["nodes"][self._name]
        return Field(self._name, name) if known else None


class Camera:
    def enable(self, period):
        _request["camera"] = period

    def getWidth(self):
        return 64

    getHeight = getWidth

    def getImage(self):
        if not (_request["camera"] and _state["image"]):
            raise ValueError("NULL pointer access")
        return bytes.fromhex(_state["image"])


class Robot:
    created = None

    def __init__(self):
        global _stream
        if Robot.created:
            print("Error: only one Robot instance can be created per controller process.", file=sys.stderr)
            return
        Robot.created = self
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, lambda *_: os._exit(1))
        _stream = _connect()
        _step(0)
        self.devices = {"camera": Camera()}

    def __del__(self):
        if _stream is None:
            os.kill(os.getpid(), signal.SIGSEGV)
        _stream.close()

    def step(self, milliseconds):
        return _step(milliseconds)

    def stepBegin(self, milliseconds):
        return _step(milliseconds)

    def stepEnd(self):
        return _step(0)

    def getSupervisor(self):
        return True

    def getNoise(self):
        """Stands for any noisy sensor."""
        return _state["noise"]

    def getBasicTimeStep(self):
        return 32.0

    def getName(self):
        return _state["name"]

    def getTime(self):
        return _state["time"]

    def getDevice(self, name):
        return self.devices.get(name)


class Supervisor(Robot):
    def getSelf(self):
        return Node("")

    def getRoot(self):
        return Node("root")

    def getFromDef(self, name):
        if not _request["writes"]:
            _step(0)  # Like many of a supervisor's calls, it waits for Webots' answer.
        return Node(name) if name in _state["nodes"] else None

    def simulationReset(self):
        _request["reset"] = True

    def simulationResetPhysics(self):
        pass

    def worldReload(self):
        _request["reload"] = True
