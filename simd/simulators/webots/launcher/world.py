"""What in a world's files would leave Webots silent: no extern robot, one that nothing controls, or no console."""

import re
from dataclasses import dataclass
from pathlib import Path

from simd.launchers.base import Health
from simd.simulators.webots.launcher.config import WebotsConfig
from simd.simulators.webots.launcher.install import Install

_STRING = rb'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(
    rb"#[^\n]*|(?P<brace>[{}])|\b(?P<field>name|controller|synchronization)\s+(?P<value>%s|FALSE)|%s"
    % (_STRING, _STRING)
)


@dataclass(frozen=True)
class Robot:
    name: str | None
    """None if it has its node's default."""
    synchronous: bool


def extern_robots(world: Path) -> list[Robot]:
    robots = []
    open_nodes: list[dict[bytes, bytes]] = []
    for token in _TOKEN.finditer(world.read_bytes()):
        if token["brace"] == b"{":
            open_nodes.append({})
        elif token["field"] and open_nodes:
            open_nodes[-1][token["field"]] = token["value"]
        elif token["brace"] and open_nodes and (fields := open_nodes.pop()).get(b"controller") == b'"<extern>"':
            name = re.sub(rb"\\(.)", rb"\1", fields.get(b"name", b"")[1:-1]).decode(errors="replace")
            robots.append(Robot(name or None, b"synchronization" not in fields))
    return robots


def others(env: WebotsConfig, robots: list[Robot]) -> list[Robot]:
    """All but the env's own."""
    names = [robot.name for robot in robots]
    own = next((names.index(name) for name in (env.robot, None) if name in names), None) if env.robot else 0
    return [robot for index, robot in enumerate(robots) if index != own]


def check(env: WebotsConfig) -> Health:
    if env.world.suffix != ".wbt":
        return Health("unhealthy", f"{env.world} is not a world", "Set `world` to a file whose name ends in .wbt.")
    try:
        robots = extern_robots(env.world)
    except OSError as error:
        return Health("unhealthy", f"cannot read the world {env.world}: {error.strerror}", "Check `world`.")
    if not robots and not env.robot:
        remedy = 'Give your robot controller "<extern>". If a PROTO does that, set `robot` to the robot\'s name.'
        return Health("unhealthy", f"no robot in {env.world} has an extern controller", remedy)
    if len(robots) > 1 and not env.robot:
        remedy = "Name the env's own as `robot`, and give the others ordinary controllers or `synchronization FALSE`."
        return Health("unhealthy", f"{len(robots)} robots in {env.world} have extern controllers", remedy)
    awaited = [repr(robot.name or "unnamed") for robot in others(env, robots) if robot.synchronous]
    if awaited and not env.connects_other_robots:
        return Health(
            "unhealthy",
            f"Webots would wait for ever for the extern robot {', '.join(awaited)}, as the env controls {env.robot!r}",
            "Check `robot`. Give the others ordinary controllers or `synchronization FALSE`, or, if the env starts "
            "their controllers itself, set connects_other_robots = true.",
        )
    return Health("healthy")


def check_layout(world: Path, install: Install) -> Health:
    """Webots opens a console of its own unless it reads a saved layout, and it reads none of a later release."""
    if not install.logs_only_through_console:
        return Health("healthy")
    layout = world.with_name(f".{world.stem}.wbproj")
    try:
        text = layout.read_text(errors="replace")
    except OSError:
        return Health("healthy")
    header = re.match(r"Webots Project File version (R\d{4}[a-z])", text)
    # Layouts from before R2020b list no consoles, and get the usual one.
    if not (header and "R2020b" <= header[1] <= install.release) or re.search(r"(?m)^consoles: .*:All:All\s*$", text):
        return Health("healthy")
    return Health(
        "unhealthy",
        f"Webots {install.release} would not report a lost node or controller: it prints only what its consoles show, "
        f"and the window layout in {layout} has none that shows everything",
        "Delete that file, or add the line `consoles: Console:All:All` to it.",
    )
