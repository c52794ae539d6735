"""What a script has set up in its own process. The oracle is Gymnasium's AsyncVectorEnv, which forks."""

import ast
import contextlib
import ctypes
import multiprocessing
import os
import random
import subprocess
import sys
import textwrap
from multiprocessing import shared_memory

import numpy as np
import probes
import pytest

import simd_client
from simd_client.making.settings.snapshot import Snapshot
from tests.support.daemon import ENVS, SIMD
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
VECTOR = 'print(gymnasium.vector.AsyncVectorEnv([Toy]).call("facts")[0])'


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


def test_a_guarded_script_gives_what_a_fork_gives(run, tmp_path):
    top = SETTINGS + "(lambda kind: setattr(kind, 'friction', 0.2))(Toy)\n"
    script = top + GUARD + "    toysim.G = 3.7\n    " + VECTOR
    expected = run(script, sys.executable)
    assert expected == ((3.7, *SET[1:5], 0.2, *SET[6:]), [], ["__main__"])
    assert run(script) == expected and (tmp_path / "log").read_text() == "toysim: asked\n"


@pytest.mark.parametrize("job", [VECTOR, "import simd_client\nprint(simd_client.make(Toy).facts())"])
def test_a_script_with_no_guard_runs_once(run, job):
    assert run(SETTINGS + job) == (SET, [], ["__main__"])


def test_a_replacement_does_not_run_the_top_level_again(run, tmp_path):
    script = f"""{SETTINGS}
import os, shutil, simd_client
shutil.rmtree("run", ignore_errors=True)
Toy.reset, Toy.pid = lambda *_, **__: (0, {{}}), lambda _: os.getpid()
{GUARD}
    envs = simd_client.AsyncVectorEnv([Toy], context="spawn", on_crash="replay")
    envs.reset()
    os.makedirs("run/checkpoint")
    os.kill(envs.call("pid")[0], 9)
    print(envs.call("facts")[0])
"""
    assert run(script)[::2] == (SET, ["__main__"]) and (tmp_path / "run/checkpoint").exists()


def test_a_seeded_trainer_repeats_and_each_env_has_a_stream_of_its_own(daemon):
    def draws(seed, **keywords):
        np.random.seed(seed)
        random.seed(seed)
        with simd_client.AsyncVectorEnv([probes.Counter] * 3, **daemon.keywords, **keywords) as envs:
            return [own[:2] for _ in range(2) for own in envs.call("draw_globals")], np.random.random()

    random.seed(0)
    daemon.make(probes.Counter).close()  # An earlier env, with only one of the generators as it will be.
    first = draws(0)
    assert len({number for pair in first[0] for number in pair}) == 12
    assert first[1] == np.random.RandomState(0).random()
    assert draws(0) == first == draws(0, envs_per_process=3) != draws(1)


@pytest.mark.parametrize("name", ["numpy", "random", "torch"])
@pytest.mark.parametrize("draws", [0, 1, 700])
def test_seeding_any_one_generator_repeats_its_seeds_and_making_envs_changes_no_draw(name, draws):
    if name == "torch":
        import torch

        place, seed, draw = 2, torch.manual_seed, lambda: torch.randn(1).item()
    else:
        place, seed = (0, np.random.seed) if name == "numpy" else (1, random.seed)
        draw = np.random.randn if name == "numpy" else lambda: random.gauss(0, 1)

    def run(envs):
        seed(0)
        before = [draw() for _ in range(draws)]
        return [Snapshot().seeds([0])["seeds"][place] for _ in range(envs)], before + [draw() for _ in range(1500)]

    seeds, drawn = run(3)
    assert len(set(seeds)) == 3 and run(3) == (seeds, drawn) and run(0)[1] == drawn


@pytest.mark.parametrize("on_crash", ["raise", "truncate"])
@pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")
def test_global_draws_after_a_crash_follow_from_the_seed_and_repeat_no_episode(daemon, on_crash):
    class Drawing(probes.Counter):
        def shuffle(self):
            self.order = np.random.random()

        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"drawn": np.random.random(), "order": self.order}

    def run():
        np.random.seed(0)
        with daemon.make(Drawing, on_crash=on_crash) as env:
            env.shuffle()
            infos = [env.reset(seed=0)[1]]
            for seed in (None, 0, 0):
                env.step(0)
                os.kill(daemon.admin.instance(env.instance_id)["pid"], 9)
                with contextlib.suppress(simd_client.InstanceLost):
                    env.step(0)
                infos.append(env.reset(seed=seed)[1])
        return [(info["drawn"], info["order"]) for info in infos]

    first = run()
    assert len(dict(first)) == 4 and run() == first


def test_settings_are_carried_however_the_source_sets_them(run, tmp_path):
    (tmp_path / "toysim.py").write_text(f"""{TOYSIM}
from gymnasium.envs.classic_control import acrobot, pendulum
TASKS, LEVEL = {{}}, None
def register(name):
    if name not in TASKS:
        TASKS[name] = 1
def configure(level):
    global LEVEL
    if LEVEL is not None:
        print("again")
    LEVEL = level
def reward(): return 1
def cost(): return 1
def facts(_):
    arm = acrobot.AcrobotEnv
    links = arm.LINK_MASS_1, arm.LINK_MASS_2, arm.LINK_MOI, arm.LINK_LENGTH_1
    return TASKS, LEVEL, reward(), cost(), links, pendulum.DEFAULT_X, pendulum.DEFAULT_Y
Toy.facts = facts
""")
    script = f"""
import gymnasium, toysim
from toysim import Toy
from gymnasium.envs.classic_control import acrobot
def main():
    from gymnasium.envs.classic_control.acrobot import AcrobotEnv
    import gymnasium.envs.classic_control.pendulum as swing
    toysim.register("a"), toysim.configure(3)
    AcrobotEnv.LINK_MASS_1, swing.DEFAULT_X = 3.0, 1.5
    setattr(AcrobotEnv, "LINK_MOI", 5.0), setattr(toysim, "reward", lambda: 2)
    for link, limit, function in [("LINK_MASS_2", "DEFAULT_Y", "cost")]:
        setattr(acrobot.AcrobotEnv, link, 4.0), setattr(swing, limit, 2.5), setattr(toysim, function, lambda: 3)
    {VECTOR}
main()
"""
    assert run(script) == run(script, sys.executable) == (({"a": 1}, 3, 2, 3, (3.0, 4.0, 5.0, 1.0), 1.5, 2.5), [], [])


def test_what_a_module_sets_up_on_first_use_is_set_up_in_each_worker(run, tmp_path):
    (tmp_path / "toysim.py").write_text(f"""{TOYSIM}
import colorsys, threading
_READY, _LOCK = False, None
def facts(_):
    global _READY, _LOCK
    if not _READY:
        vars(colorsys).update(started=True)
        _READY = True
    if _LOCK is None:
        _LOCK = threading.Lock()
    return hasattr(colorsys, "started"), _LOCK.locked()
Toy.facts = facts
""")
    script = f"import gymnasium\nfrom toysim import Toy\nToy().facts()\n{VECTOR}"
    assert run(script) == run(script, sys.executable) == ((True, False), [], [])


def test_a_keyword_of_simds_that_a_base_class_takes_is_an_error(daemon):
    class Forwarding(probes.Moded):
        def __init__(self, **keywords):
            super().__init__(**keywords)

    for maker in (Forwarding, lambda **keywords: Forwarding(**keywords)):
        with pytest.raises(simd_client.SpawnFailed, match="both simd and the env take `wait`"):
            daemon.make(maker, wait=3)
    daemon.make(lambda: Forwarding(), wait=3).close()


def test_a_named_env_on_the_programs_own_daemon_sees_the_program_as_it_is_now(tmp_path):
    (tmp_path / "lab.py").write_text(
        "import os, sys, gymnasium, probes\nG = 9.8\nclass Env(probes.Counter):\n"
        "    def facts(self):\n"
        "        os.umask(umask := os.umask(0))\n"
        "        return (umask, sys.getrecursionlimit(),\n"
        "            G, os.environ.get('LEVEL'), os.environ['OMP_NUM_THREADS'], os.getcwd(), sys.argv[1:])\n"
        "gymnasium.register('Env-v0', Env)\n"
    )
    (tmp_path / "sweep.py").write_text("""
import os, sys, gymnasium, lab, simd_client
for level in "12":
    os.environ["LEVEL"], os.environ["OMP_NUM_THREADS"], lab.G = level, level + "0", float(level)
    os.mkdir(level), os.chdir(level), os.umask(int(level) * 8 + 7), sys.setrecursionlimit(int(level) * 2000)
    with simd_client.make("lab:Env-v0") as env:
        assert env.facts() == gymnasium.make("lab:Env-v0").unwrapped.facts(), env.facts()
    if level == "2":
        del os.environ["LEVEL"]
        assert simd_client.make("lab:Env-v0").facts()[3] is None
""")
    environ = {**os.environ, "PYTHONPATH": str(ENVS), "SIMD_AUTOSTART": "1", "XDG_STATE_HOME": str(tmp_path)}
    subprocess.run([*SIMD, "run", "sweep.py", "--seed=3"], cwd=tmp_path, env=environ, check=True)


def test_settings_in_objects_that_the_script_imports_by_name_are_carried(run, tmp_path):
    objects = "import types\nconfig, TABLE = types.SimpleNamespace(g=9.8), dict(legs=4)\n"
    (tmp_path / "toysim.py").write_text(f"{TOYSIM}{objects}Toy.facts = lambda _: (config.g, TABLE, G)")
    imports = "import gymnasium\nfrom toysim import G, TABLE, Toy, config as settings\n"
    script = f"{imports}settings.g, TABLE['legs'], G = 1.6, 6, 0\n{VECTOR}"
    assert run(script) == ((1.6, {"legs": 6}, 9.8), [], [])


def test_more_data_than_a_request_holds_does_not_stop_an_env_that_has_no_use_for_it(run, tmp_path):
    (tmp_path / "dataset.py").write_text("import numpy\n" + "".join(f"A{n} = numpy.ones(10**6)\n" for n in range(9)))
    assert run(f"import dataset\n{SETTINGS}{VECTOR}")[0] == SET


def test_a_setting_that_cannot_travel_is_an_error_where_the_env_uses_it(run):
    more = """
    import threading, pytest
    toysim.LOCK = threading.Lock()
    Toy.lock = lambda self: toysim.LOCK.acquire()
    with pytest.raises(RuntimeError, match="set toysim.LOCK to a value that cannot reach"):
        gymnasium.vector.AsyncVectorEnv([Toy]).call("lock")
    """
    assert run(SETTINGS + textwrap.dedent(more) + VECTOR)[0] == SET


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
