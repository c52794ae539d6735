"""What a script has set up in its own process. The oracle is Gymnasium's AsyncVectorEnv with context="spawn"."""

import ast
import ctypes
import multiprocessing
import subprocess
import sys
import textwrap
from multiprocessing import shared_memory

import probes
import pytest

from tests.support.daemon import SIMD
from tests.support.waiting import wait_until

TOYSIM = """
import logging, gymnasium, numpy
G, MASS, SIZE, PARTS, WINDOW_IS_OPEN, CACHE = 9.8, 1.0, 1.0, {"legs": 4}, False, {}

def set_size(size):
    global SIZE
    SIZE = size

def open_window():
    global WINDOW_IS_OPEN
    WINDOW_IS_OPEN = CACHE["window"] = True

class Toy(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    friction = 0.5

    def colour(self):
        return "grey"

    def facts(self):
        logging.getLogger("toysim").info("asked")
        return G, MASS, SIZE, PARTS, CACHE, self.friction, self.colour(), numpy.geterr()["divide"]
"""
SETTINGS = """
import logging, sys, gymnasium, numpy, toysim
from toysim import Toy
with open("runs", "a") as runs:
    runs.write(__name__ + " ")
toysim.G = 1.6
setattr(toysim, "MASS", 2.0)
toysim.set_size(3.0)
toysim.PARTS["legs"] = 6
Toy.friction = 0.1
Toy.colour = lambda self: "red"
numpy.seterr(divide="raise")
logging.basicConfig(filename="log", level=logging.INFO, format="%(name)s: %(message)s")
"""
SET = (1.6, 2.0, 3.0, {"legs": 6}, {}, 0.1, "red", "raise")
GUARD = 'if __name__ == "__main__":\n'
VECTOR = 'print(gymnasium.vector.AsyncVectorEnv([Toy], context="spawn").call("facts")[0])'


@pytest.fixture
def run(daemon, tmp_path):
    (tmp_path / "toysim.py").write_text(TOYSIM)

    def run(script, *prefix):
        """What it printed, its warnings, and the names that its top level ran under."""
        for name in ("runs", "log"):
            (tmp_path / name).write_text("")
        (tmp_path / "train.py").write_text(script)
        command = [*(prefix or [*SIMD, "run"]), "train.py", "--seed=3"]
        done = subprocess.run(command, cwd=tmp_path, env=daemon.client_environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        warnings = [line.partition("SimdWarning: ")[2] for line in done.stderr.splitlines() if "SimdWarning: " in line]
        return ast.literal_eval(done.stdout), warnings, (tmp_path / "runs").read_text().split()

    return run


def test_a_guarded_script_gives_what_spawn_gives(run, tmp_path):
    top = SETTINGS + "assert sys.argv[1] == '--seed=3'\n(lambda kind: setattr(kind, 'friction', 0.2))(Toy)\n"
    script = top + GUARD + "    toysim.G = 3.7\n    " + VECTOR
    expected = run(script, sys.executable)
    assert expected == ((*SET[:5], 0.2, *SET[6:]), [], ["__main__", "__mp_main__"])
    assert run(script) == expected and (tmp_path / "log").read_text() == "toysim: asked\n"


@pytest.mark.parametrize(
    "job",
    [
        VECTOR,
        f"{VECTOR}\n{GUARD}    pass",
        f"{GUARD}    {VECTOR.replace('spawn', 'fork')}",
        f"import simd_client\n{GUARD}    print(simd_client.make(Toy).facts())",
        f"import simd_client\nsimd_client.make('CartPole-v1')\n{GUARD}    {VECTOR}",
    ],
    ids=["no guard", "outside the guard", "fork", "make", "another env outside the guard"],
)
def test_any_other_script_runs_once_and_its_settings_are_carried(run, tmp_path, job):
    assert run(SETTINGS + job) == (SET, [], ["__main__"])
    assert (tmp_path / "log").read_text() == "toysim: asked\n"


def test_settings_in_objects_that_the_script_imports_by_name_are_carried(run, tmp_path):
    objects = "import types\nconfig, TABLE = types.SimpleNamespace(g=9.8), dict(legs=4)\n"
    (tmp_path / "toysim.py").write_text(f"{TOYSIM}{objects}Toy.facts = lambda _: (config.g, TABLE, G)")
    imports = "import gymnasium\nfrom toysim import G, TABLE, Toy, config as settings\n"
    script = f"{imports}settings.g, TABLE['legs'], G = 1.6, 6, 0\n{VECTOR}"
    assert run(script) == ((1.6, {"legs": 6}, 9.8), [], [])


def test_what_is_not_carried_is_named(run):
    more = """
    import logging.handlers, threading
    toysim.LOCK = threading.Lock()
    toysim.open_window()
    logging.root.addHandler(logging.handlers.BufferingHandler(9))
    """
    facts, warnings, _ = run(SETTINGS + textwrap.dedent(more) + VECTOR)
    assert facts == SET and len(warnings) == 2
    assert "toysim.LOCK, which cannot be pickled; the log handler BufferingHandler" in warnings[0]
    assert "toysim.WINDOW_IS_OPEN is True in this program, and False in the env's process" in warnings[1]


def test_a_top_level_that_cannot_run_again_still_gives_its_settings(run):
    facts, (warning,), _ = run(f"import os; os.mkdir('results')\n{SETTINGS}{GUARD}    {VECTOR}")
    assert facts == SET and "raised FileExistsError" in warning


def test_a_top_level_that_only_imports_libraries_and_defines_things_is_not_run(run):
    script = """
import dataclasses, sys, wave, gymnasium
LIMIT = 3

@dataclasses.dataclass
class Args:
    seed: int = int("1")

class Toy(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def facts(self):
        return "wave" in sys.modules
"""
    assert run(f"{script}{GUARD}    {VECTOR}")[0] is False


@pytest.mark.slow
def test_torchs_default_dtype_follows_once_the_env_imports_torch(daemon):
    import torch

    class Torchy(probes.Counter):
        def dtypes(self):
            return "torch" in sys.modules, str(__import__("torch").get_default_dtype())

    torch.set_default_dtype(torch.float64)
    try:
        with daemon.make(Torchy) as env:
            assert env.dtypes() == (False, "torch.float64")
    finally:
        torch.set_default_dtype(torch.float32)


def holding(read):
    env = probes.Counter()
    env.read = read
    return env


def test_the_env_sees_later_writes_to_a_managers_dict(daemon):
    with multiprocessing.get_context("spawn").Manager() as manager:
        levels = manager.dict(level=1, nested=manager.list([1]))
        with daemon.make(lambda: holding(lambda: (levels["level"], levels["nested"][0]))) as env:
            levels["level"] = levels["nested"][0] = 2
            assert env.read() == (2, 2)


@pytest.mark.parametrize("by_name", [False, True])
def test_the_trainers_shared_memory_outlives_close(daemon, by_name):
    block = shared_memory.SharedMemory(create=True, size=8)
    given = block.name if by_name else block

    def make():
        own = shared_memory.SharedMemory(given) if by_name else given
        return holding(lambda: own.buf[0])

    try:
        with daemon.make(make) as env:
            block.buf[0] = 7
            assert env.read() == 7
            tree = daemon.tree(env.instance_id)
        wait_until(lambda: not any(process.is_running() for process in tree), what="the keeper to exit too")
        shared_memory.SharedMemory(block.name).close()
    finally:
        block.close()
        block.unlink()


@pytest.mark.parametrize("kind", [multiprocessing.Value, multiprocessing.RawValue])
def test_the_error_for_a_multiprocessing_value_says_what_to_use(daemon, kind):
    level = kind(ctypes.c_int, 1)
    with pytest.raises(TypeError, match=r"the variable level is a .*Manager\(\)\.Value\(\)"):
        daemon.make(lambda: holding(lambda: level.value))
