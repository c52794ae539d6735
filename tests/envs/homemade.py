"""Wrappers as people write them, each with another kind of memory. Most add a number to the reward."""

import collections
import ctypes
import dataclasses
import enum
import itertools
import multiprocessing
import os
import random
import socket
import subprocess
import tempfile
import threading
import time
import types

import gymnasium
import numpy as np


class Bonus(gymnasium.Wrapper):
    def __init__(self, env=None):
        super().__init__(env or gymnasium.make("CartPole-v1", max_episode_steps=4))
        self.build()

    def build(self):
        pass

    def begin(self):
        pass

    def reset(self, **kwargs):
        self.begin()
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + float(self.bonus()), *rest


class Scenes(Bonus):
    scene = 0

    def begin(self):
        self.scene += 1

    def bonus(self):
        return self.scene


_MODULES_GENERATOR = np.random.default_rng(5)


class Generators(Bonus):
    def build(self):
        _MODULES_GENERATOR.bit_generator.state = np.random.default_rng(5).bit_generator.state
        self.own = [np.random.RandomState(1), random.Random(2), np.random.Generator(np.random.Philox(3))]
        self.seeds, self.also = np.random.SeedSequence(4), self.own[0]

    def begin(self):
        self.child = np.random.default_rng(self.seeds.spawn(1)[0])

    def bonus(self):
        held = sum(generator.random() for generator in (*self.own, self.child, _MODULES_GENERATOR))
        return held + self.also.randn() + np.random.randn() + random.gauss(0, 1) + self.action_space.sample()


class Indirect(Bonus):
    """Its state is behind methods of built-in types, and in a thread's own attributes."""

    def build(self):
        self.draw, self.take, self.local = random.Random(1).random, list(range(99)).pop, threading.local()
        self.local.steps = 0

    def bonus(self):
        self.local.steps += 1
        return self.draw() + self.take() + self.local.steps


class Torch(Bonus):
    def build(self):
        import torch

        torch.manual_seed(0)
        self.generator, self.layer = torch.Generator().manual_seed(1), torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.Adam(self.layer.parameters())

    def bonus(self):
        import torch

        loss = self.layer(torch.rand(2) + torch.rand(2, generator=self.generator)).square().sum()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


class Stage(enum.Enum):
    EASY, HARD = 1, 2


@dataclasses.dataclass(frozen=True)
class Goal:
    place: float


class Slotted:
    __slots__ = ("count", "late")


Pair = collections.namedtuple("Pair", "first second")


class Containers(Bonus):
    def build(self):
        self.visits, self.recent = collections.defaultdict(int), collections.deque(maxlen=30)
        self.order, self.seen = collections.OrderedDict(a=1, b=2, c=3), set()
        self.start = self.position = np.zeros(2)
        self.grid, self.slots, self.stage, self.gone = np.zeros((3, 3)), Slotted(), Stage.EASY, 1
        self.row, self.slots.count, self.rule = self.grid[1], 0, self.easy
        self.scenes, self.tickets, self.first = itertools.cycle([1, 2, 3]), itertools.count(), True

    def easy(self):
        return 1

    def hard(self):
        return 2

    def begin(self):
        if self.first:
            self.first, self.goals, self.column = False, [Goal(np.random.random())], self.grid[:, 0]
            self.same_goals, self.ring = self.goals, types.SimpleNamespace(turns=0)
            self.ring.next = self.ring
            del self.gone
        else:
            self.stage, self.rule, self.slots.late = Stage.HARD, self.hard, Pair(np.float32(0.5), float("nan"))
        self.goals.append(Goal(self.goals[-1].place + next(self.scenes) + next(self.tickets)))
        self.order.move_to_end(next(iter(self.order)))

    def bonus(self):
        self.slots.count, self.position = self.slots.count + 1, self.position + 1
        self.visits[self.slots.count % 19, "x"] += 1
        self.recent.append(np.float64(self.slots.count))
        self.seen.add(f"place {self.slots.count % 21}")
        self.grid += 1
        self.ring.next.turns += 1
        sums = [sum(self.visits.values()), sum(self.recent), len(self.seen), next(iter(self.order.values()))]
        arrays = self.start.sum() + self.position.sum() + self.row.sum() + self.column.sum()
        return sum(sums) + arrays + self.same_goals[-1].place + self.stage.value + self.rule() + self.ring.turns


def closure():
    total = 0.0

    def shape(reward):
        nonlocal total
        total += reward
        return total

    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1", max_episode_steps=4), shape)


class Connected(Bonus):
    """Opens its handles in its first reset and its first step, and checks at each step that they are its own."""

    def build(self):
        self.started, self.log, self.log_is_open, self.episodes = False, None, False, 0

    def begin(self):
        self.episodes += 1
        if not self.started:
            self.listener = socket.create_server(("127.0.0.1", 0))
            self.address, self.where = self.listener.getsockname(), f"127.0.0.1:{self.listener.getsockname()[1]}"
            self.folder = tempfile.TemporaryDirectory()
            self.settings = {"path": self.folder.name, "gain": np.random.random()}
            self.owner, self.fd, self.started = os.getpid(), self.listener.fileno(), True

    def bonus(self):
        if not self.log_is_open:
            self.log, self.log_is_open = open(os.devnull, "w"), True  # noqa: SIM115
        self.log.write("step")
        assert (self.address, self.fd, self.owner) == (self.listener.getsockname(), self.listener.fileno(), os.getpid())
        assert self.where.endswith(f":{self.address[1]}") and self.settings["path"] == self.folder.name
        return self.episodes + self.settings["gain"]

    def close(self):
        if self.started:
            self.listener.close(), self.folder.cleanup()
        if self.log:
            self.log.close()


class Remade(Scenes):
    """Makes another env for every second episode, and in its first step an object of a library that it has not used."""

    statistics = None

    def begin(self):
        super().begin()
        if self.scene % 2:
            self.env = gymnasium.make("CartPole-v1", max_episode_steps=self.scene + 1)
            self.env.reset(seed=self.scene)

    def bonus(self):
        from stable_baselines3.common.running_mean_std import RunningMeanStd

        self.statistics = self.statistics or RunningMeanStd()
        self.statistics.update(np.array([self.scene, 0.0]))
        return self.statistics.mean


class Leaky(Scenes):
    def build(self):
        self.leak = []

    def begin(self):
        super().begin()
        self.leak.append(bytes(600_000))


_EPISODES = 0


class Hidden(Scenes):
    """None of this shows in its results, and none can be carried."""

    def build(self):
        self.native, self.constant = ctypes.c_int(0), ctypes.c_int(7)
        self.stream, self.drawn = (number for number in itertools.count()), np.random.default_rng().random()

    def begin(self):
        global _EPISODES
        super().begin()
        self.native.value, _EPISODES = self.native.value + 1, _EPISODES + 1


class Memoizing(Scenes):
    def begin(self, memo=[]):  # noqa: B006
        super().begin()
        memo.append(self.scene)


class Misnamed(Bonus):
    """Ordinary counters."""

    address, next_port, pid, handle = 5000, 2000, 2**22 - 1, 1

    def begin(self):
        self.address, self.next_port, self.pid, self.handle = (
            self.address + 1,
            self.next_port + 1,
            self.pid - 1,
            self.handle + 1,
        )

    def bonus(self):
        return self.address + self.next_port + 3 * self.pid + self.handle


class Node:
    visits = 0


class Visiting(Bonus):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def begin(self):
        for node in self.nodes:
            node.visits += 1

    def bonus(self):
        return sum(node.visits for node in self.nodes)


def in_a_set():
    return Visiting({Node()})


def as_a_key():
    return Visiting({Node(): {}})


class ManyStates(np.random.RandomState):
    """As ManiSkill's generator for a batch."""

    def get_state(self, *args, **kwargs):
        return np.array([object()])


class Batched(Scenes):
    def begin(self):
        super().begin()
        self.generator = ManyStates(self.scene)


class Chained(Scenes):
    def __init__(self, length):
        super().__init__()
        self.first = None
        for _ in range(length):
            self.first = types.SimpleNamespace(following=self.first)


class OfTheClass(Bonus):
    """A curriculum that all its objects share."""

    level = 0

    def begin(self):
        OfTheClass.level += 1

    def bonus(self):
        return OfTheClass.level // 4


class Collector(Bonus):
    def build(self):
        self.frames = []

    def bonus(self):
        self.frames.append(bytes(300_000))
        return 0


class Tasks(Scenes):
    task = 0

    def set_task(self, task):
        self.task = task

    def bonus(self):
        return 100 * self.task + self.scene


class Noisy(Scenes):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"sample": np.random.default_rng().random()}


class Slow(OfTheClass):
    def bonus(self):
        time.sleep(0.02)
        return super().bonus()


class Native(Scenes):
    def bonus(self):
        time.sleep(0.02)
        self.stream = (number for number in range(3))
        return self.scene


class Launching(Scenes):
    """Starts its simulator itself, as sumo-rl does."""

    def build(self):
        self.simulator = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def bonus(self):
        self.simulator.stdin.write(b"x")
        return self.scene + self.simulator.stdout.read(1)[0]

    def child(self):
        return self.simulator.pid

    def close(self):
        self.simulator.communicate()


class Garage(Bonus):
    """Connects in its first reset to a simulator whose ids differ from start to start. Each reset replaces its car."""

    car = simulator = None

    def begin(self):
        if self.simulator is None:
            self.simulator, theirs = multiprocessing.Pipe()
            multiprocessing.get_context("fork").Process(target=_keep_cars, args=(theirs,), daemon=True).start()
        self.simulator.send(self.car)
        self.car, self.cars = self.simulator.recv()

    def bonus(self):
        return self.cars


def _keep_cars(connection):
    cars = set()
    for car in itertools.count(random.SystemRandom().randrange(10**9, 10**10)):
        cars = cars - {connection.recv()} | {car}
        connection.send((car, len(cars)))


class Recorder(Scenes):
    """Adds each episode's number to a file, in one of the ways that recorders do."""

    def __init__(self, path, way):
        self.path, self.way, self.episodes = path, way, []
        super().__init__()
        if way == "held":
            self.file = open(path, "wb", buffering=0)  # noqa: SIM115
        elif way == "native":
            self.fd = ctypes.CDLL(None).creat(os.fsencode(path), 0o644)

    def begin(self):
        super().begin()
        line = b"%d," % self.scene
        if self.way in ("held", "native"):
            os.write(self.file.fileno() if self.way == "held" else self.fd, line)
        elif self.way == "appended":
            with open(self.path, "ab") as file:
                file.write(line)
        else:
            self.episodes.append(line)

    def close(self):
        if self.episodes:
            with open(self.path, "ab" if self.way == "at close" else "wb") as file:
                file.writelines(self.episodes)


class Hooked(Scenes):
    def build(self):
        self.unlisted = 0

    def begin(self):
        super().begin()
        self.unlisted += 1

    def simd_get_state(self):
        return {"scene": self.scene}

    def simd_set_state(self, state):
        self.scene = state["scene"]


class BadlyHooked(Hooked):
    def simd_set_state(self, state):
        pass


class Tunable(Bonus):
    """Its parameters are in a library's variable, where only repeating the calls can reach."""

    def set_parameter(self, name, value):
        os.environ[f"TUNABLE_{name.upper()}"] = str(value)

    def bonus(self):
        return float(os.environ.get("TUNABLE_G", 9.8)) * float(os.environ.get("TUNABLE_M", 1))
