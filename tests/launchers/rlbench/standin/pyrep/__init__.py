"""A stand-in for PyRep and CoppeliaSim's library: no physics, but the original's demands and ways of failing.

A test injects a fault by creating a file, named `<fault>.<anything>`, in the folder STANDIN_FAULTS. Each strikes once.
"""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import x11


def _at_exec(name):
    entries = Path("/proc/self/environ").read_bytes().decode().split("\0")
    return dict(entry.partition("=")[::2] for entry in entries).get(name, "")


if not any(Path(folder, "libcoppeliaSim.so.1").exists() for folder in _at_exec("LD_LIBRARY_PATH").split(":")):
    raise ImportError("libcoppeliaSim.so.1: cannot open shared object file: No such file or directory")


def _say(text):
    print(text, file=sys.stderr, flush=True)


def hang(why):
    _say(f"stand-in: blocked, {why}")
    threading.Event().wait()


def segfault(*_):
    _say("\n\nError: signal 11:\n\nlibcoppeliaSim.so.1(+0x30)\nQMutex: destroying locked mutex")
    os._exit(1)


def strikes(fault):
    for path in Path(os.environ.get("STANDIN_FAULTS", "/nonexistent")).glob(f"{fault}.*"):
        try:
            path.unlink()
        except FileNotFoundError:  # Another instance took it.
            continue
        return True
    return False


class _Library:
    thread = None
    scene_is_gone = False
    frames_drawn = 0

    def launch(self, scene, headless):
        root = Path(os.environ["COPPELIASIM_ROOT"])
        if self.thread:
            hang("launched twice")
        if not (str(root).isascii() and scene.isascii()):
            hang("a path is not ASCII")
        assert headless, "a window would open"
        before = os.getcwd()
        os.chdir(root)
        self._start_qt(root)
        if not (root / "simAddOnScript_PyRep.lua").exists():
            raise RuntimeError("The call failed on the V-REP side. Return value: -1")
        if "allowOldEduRelease" not in (root / "system/usrset.txt").read_text():
            hang("this release has expired")
        self._settings = root / "system/settings.dat"
        if strikes("hang_in_launch") or (self._settings.exists() and self._settings.read_text() == "running"):
            hang("the last run crashed")
        self._settings.write_text("running")
        if (root / "remoteApiConnections.txt").exists():
            self._remote_api = socket.create_server(("127.0.0.1", 0))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "scene_is_gone", True))
        signal.signal(signal.SIGSEGV, segfault)
        self.thread, self._pid = threading.current_thread(), os.getpid()
        print("CoppeliaSim stand-in, on", os.environ["DISPLAY"])
        os.chdir(before)

    def _start_qt(self, root):
        plugins = os.environ.get("QT_QPA_PLATFORM_PLUGIN_PATH", "")
        if not Path(plugins, "platforms/libqxcb.so").exists() or "QT_PLUGIN_PATH" in os.environ:
            _say(f'qt.qpa.plugin: Could not load the Qt platform plugin "xcb" in "{plugins}"')
            os.abort()
        self._display = x11.connect_or_none()
        if not self._display or os.environ.get("QT_QPA_PLATFORM", "xcb") != "xcb":
            _say(f"qt.qpa.xcb: could not connect to display {os.environ.get('DISPLAY', '')}")
            os.abort()
        threading.Thread(target=self._watch_display, args=(x11.connect_or_none(),), daemon=True).start()

    @staticmethod
    def _watch_display(connection):
        try:
            connection.recv(1)
        finally:
            _say("The X11 connection broke (error 1). Did the X11 server die?")
            os._exit(1)

    def call(self):
        """Any call into the library."""
        assert threading.current_thread() is self.thread, "not the thread that launched"
        if os.getpid() != self._pid:
            hang("forked after launch")
        self.scene_is_gone |= strikes("lose_scene")
        if self.scene_is_gone:
            raise RuntimeError("The call failed on the V-REP side. Return value: -1")

    def draw(self):
        self.call()
        if strikes("bad_gl") or not x11.answers(self._display):
            segfault()
        self.frames_drawn += 1

    def close(self):
        time.sleep(0.01)
        self._settings.write_text("closed")
        print("CoppeliaSim stand-in closed")
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)


library = _Library()
