"""The keys of a Webots entry."""

from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from simd.config.types import FilePath, listed
from simd.launchers.programs.ports import USUAL_RANGE
from simd.simulators.gym.launcher import GymConfig

_Port = Annotated[int, Field(ge=1024, le=65535)]
_OWN_FLAGS = {
    "--port": "set `ports`",
    "--minimize": "set `minimize`",
    "--no-rendering": "set `main_view`",
    "--mode": "it is always fast",
}


class WebotsConfig(GymConfig):
    shares_processes = False

    private_home: bool = True
    home: FilePath | None = None
    """The install. By default `WEBOTS_HOME`, or else `webots` on `PATH`, `/usr/local/webots` or the snap."""
    world: FilePath
    robot: str | None = None
    """The name of the robot to control, where the world file alone does not tell."""
    connects_other_robots: bool = False
    """The env starts controllers for the world's other extern robots."""
    pause_when_idle: bool = True
    minimize: bool = True
    """Turn it off if loading stalls, as it can before R2025a under some window managers."""
    main_view: bool = False
    """Draw the main 3D view too. Cameras draw without it; `exportImage` needs it before R2025a."""
    ports: tuple[_Port, _Port] = USUAL_RANGE
    """The first and the last to ask for. Webots may take up to ten above."""
    flags: Annotated[list[str], BeforeValidator(listed)] = []

    @field_validator("ports")
    @classmethod
    def _ascending(cls, ports: tuple[int, int]) -> tuple[int, int]:
        if ports[0] > ports[1]:
            raise ValueError("write the first port and then the last, such as [21000, 21099]")
        return ports

    @field_validator("flags")
    @classmethod
    def _not_simds_own(cls, flags: list[str]) -> list[str]:
        for flag in flags:
            if advice := _OWN_FLAGS.get(flag.partition("=")[0]):
                raise ValueError(f"simd passes {flag} itself; {advice}")
        return flags
