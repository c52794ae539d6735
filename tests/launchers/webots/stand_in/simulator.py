"""The stand-in's bin/webots-bin."""

import contextlib
import hashlib
import json
import os
import random
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import quote

import scene
import x11

RELEASE = (Path(__file__).parents[1] / "resources/version.txt").read_text()[:6]
BY_PORT, PER_USER = RELEASE >= "R2022b", RELEASE >= "R2023b"
FLAGS = {"--batch", "--mode", "--minimize", "--stdout", "--stderr", "--log-performance"}
FLAGS |= {"--port", "--extern-urls"} if BY_PORT else {"--no-sandbox"}
FLAGS |= {"--no-rendering"} if RELEASE >= "R2021a" else set()
# Long enough that a launcher which does not wait for each sign of readiness gets ahead of it.
LAG_SECONDS = 0.08

options = dict(argument.partition("=")[::2] for argument in sys.argv[1:] if argument.startswith("-"))
WORLD = Path(sys.argv[-1])
LAYOUT = WORLD.with_name(f".{WORLD.stem}.wbproj")
SAVED = LAYOUT.read_text() if LAYOUT.exists() else ""
READS_CONSOLES = "R2020b" <= SAVED.partition("version ")[2][:6] <= RELEASE  # Otherwise it opens one itself.
IS_MUTE = RELEASE < "R2022b" and READS_CONSOLES and ":All:All" not in SAVED


def log(level, message):
    flag, stream = ("--stdout", sys.stdout) if level == "INFO" else ("--stderr", sys.stderr)
    if flag in options and not IS_MUTE:
        print(f"{level}: {message}", file=stream, flush=True)


def idle():
    while True:
        signal.pause()


def abort(message):
    print(message, file=sys.stderr, flush=True)
    os.abort()


def open_display():
    if os.environ.get("QT_QPA_PLATFORM_PLUGIN_PATH"):
        abort('qt.qpa.plugin: Could not find the Qt platform plugin "xcb"')
    return x11.connect_or_none() or abort(f"qt.qpa.xcb: could not connect to display {os.environ.get('DISPLAY')}")


def open_port():
    """On loopback, where the original takes every interface."""
    first = int(options.get("--port", 1234))
    for port in range(first, first + 11):
        with contextlib.suppress(OSError):
            server = socket.create_server(("127.0.0.1", port))
            if port != first:
                log("WARNING", f"Could not listen to extern controllers on port {first}. Using port {port} instead.")
            return server
    sys.exit(f"webots: failed to open TCP server in the port range [{first}-{first + 10}]")


def instance_folder(port):
    tmp = Path(os.environ["WEBOTS_TMPDIR"])
    if not PER_USER:
        return tmp / f"webots-{port}"
    user = os.environ.get("USER") or os.environ.get("USERNAME") or "default"
    return (tmp if tmp.is_dir() else Path("/tmp")) / "webots" / user / str(port)


def listen(path):
    time.sleep(LAG_SECONDS)
    path.parent.mkdir(parents=True, exist_ok=True)
    server = socket.socket(socket.AF_UNIX)
    try:
        server.bind(str(path))
    except OSError as error:
        log("ERROR", f"Cannot listen to the local server (server name = '{path}'): {error}")
        idle()
    server.listen()
    return server


def announce(folder, port, robot):
    name, room = quote(robot, safe=""), max(91 - len(f"{folder}/ipc//extern"), 4) // 2 * 2
    if len(name) > room:
        name = hashlib.sha1(name.encode()).hexdigest()[:room]
    log("INFO", f"'{robot}' extern controller: Waiting for local or remote connection on port {port}.")
    if "--extern-urls" in options:
        print(f"ipc://{port}/{name}" + f"\ntcp://<ip_address>:{port}/{name}" * PER_USER, flush=True)
    return listen(folder / "ipc" / name / "extern")


def run_controller(name):
    """The simulation goes on without one that fails."""
    script = WORLD.parents[1] / "controllers" / name / f"{name}.py"
    if not script.exists():
        log("WARNING", f"{name}: Could not find controller file:")
    elif status := subprocess.run(["python3", script]).returncode:
        log("WARNING", f"'{name}' controller " + ("crashed." if status < 0 else f"exited with status: {status}."))


def serve(servers, world, display):
    """Ends on a signal, but only if this loop is alive to see it."""
    quit_asked, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    controller = None
    while True:
        ready = select.select([quit_asked, *servers, *filter(None, [controller])], [], [])[0][0]
        if ready == quit_asked:
            if controller:
                with contextlib.suppress(OSError):
                    controller.write(b"null\n")
                    select.select([controller], [], [], 1)
            return
        if ready is not controller:
            connection, _ = ready.accept()
            if controller:
                log("INFO", "refusing connection attempt from another extern controller.")
                connection.close()
                continue
            while not connection.recv(1, socket.MSG_PEEK):  # A silent probe freezes it.
                time.sleep(1)
            log("INFO", f"'{servers[ready]}' extern controller: connected.")
            controller, robot = connection.makefile("rwb", buffering=0), servers[ready]
        elif not (line := controller.readline()):
            controller = None
        elif not x11.answers(display):
            sys.exit("The X11 connection broke. Did the X11 server die?")
        else:
            request = json.loads(line)
            reply = None if request["reload"] else {**world.step(request), "name": robot}
            connection.sendall(json.dumps(reply).encode() + b"\n")


def main():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    display = open_display()
    for flag in options.keys() - FLAGS:
        print(f"webots: invalid option: '{flag}'", file=sys.stderr if PER_USER else sys.stdout)
        sys.exit(1)
    if "--batch" not in options or options.get("--mode") not in ("fast", "run") or os.environ.get("WEBOTS_SAFE_MODE"):
        idle()  # A dialog, or a paused world.
    tcp = open_port() if BY_PORT else None
    port = tcp and tcp.getsockname()[1]
    folder = instance_folder(port) if BY_PORT else Path(os.environ["WEBOTS_TMP_PATH"])
    folder.mkdir(parents=True, exist_ok=True)
    path = WORLD
    if not path.is_file():
        sys.exit(f"webots: could not open file: '{path}'")
    text = path.read_text()
    if not scene.parses(text):
        log("ERROR", f"'{path}':1:1: error: Expected field name or '}}', found end of file.")
        log("ERROR", f"'{path}': Failed to load due to syntax error(s).")
        idle()
    for level, message in scene.load_errors(text):
        log(level, message)
    for name in scene.controllers(text):
        threading.Thread(target=run_controller, args=[name], daemon=True).start()
    robots = scene.extern_robots(text)
    if PER_USER:
        (folder / "loading").touch()
    image = Path(f"/dev/shm/snap.webots.Camera_Image_{os.getpid()}_0")
    if BY_PORT:
        servers = {announce(folder, port, robot): robot for robot in robots}
    else:
        address = Path(os.environ["TMPDIR"]).resolve() / f"webots_{os.getpid()}_{random.randrange(10**6)}"
        image.touch()
        (folder / "WEBOTS_SERVER").write_text(str(address))
        servers = {listen(address): robot for robot in robots[:1]}
    (folder / "loading").unlink(missing_ok=True)
    serve(servers, scene.Scene(text), display)
    shutil.rmtree(folder, ignore_errors=True)
    image.unlink(missing_ok=True)
    if RELEASE < "R2022b" or "WEBOTS_DISABLE_SAVE_SCREEN_PERSPECTIVE_ON_CLOSE" not in os.environ:
        LAYOUT.write_text(f"Webots Project File version {RELEASE}\nconsoles: Console:All:All\n")
    if "--log-performance" in options:
        Path(options["--log-performance"]).write_text("steps\n")


if __name__ == "__main__":
    main()
