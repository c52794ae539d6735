"""What an env prints reaches the trainer's terminal, and a debugger in it works as in a local env."""

import io
import os
import sys
import time
import warnings

import gymnasium as gym
import pytest

import simd_client
from tests.support.waiting import wait_until

CONFIG = {"defaults": {"gl": "none"}}


def cart(on_step=lambda: None, on_start=lambda: None):
    class Cart(gym.Wrapper):
        def step(self, action):
            on_step()
            return super().step(action)

    def make():
        on_start()
        return Cart(gym.make("CartPole-v1"))

    return make


def stopper(how):
    def stop():
        height = 41  # noqa: F841
        if how == "breakpoint":
            breakpoint()
        else:
            import pdb

            pdb.set_trace()
        print("went on")

    return stop


class Typist(io.StringIO):
    def __init__(self, text, seconds=0.0):
        super().__init__(text)
        self.seconds = seconds

    def readline(self):
        time.sleep(self.seconds)  # Longer than the deadline that is being tested.
        self.seconds = 0.0
        return super().readline()


def test_prints_and_warnings_are_marked_with_the_envs_index(daemon, transport, capsys):
    def talk(name):
        def on_step():
            print(f"{name} steps\n\x1b[2Jtwice")
            warnings.warn(f"{name} is tired", stacklevel=1)

        return cart(on_step, lambda: print(name, "starts"))

    envs = daemon.make_vec([talk("ann"), cart(), talk("bob")], 3, transport=transport, envs_per_process=2)
    envs.reset(seed=0)
    envs.step([0, 0, 0])
    out, err = capsys.readouterr()
    heard = ((0, "ann starts"), (0, "ann steps"), (0, "twice"), (2, "bob starts"), (2, "bob steps"), (2, "twice"))
    assert sorted(out.splitlines()) == [f"[env {row}] {line}" for row, line in heard]
    assert any(line.startswith("[env 2] ") and "UserWarning: bob is tired" in line for line in err.splitlines())
    wait_until(lambda: "bob steps" in daemon.admin.logs(envs.instance_ids[2]))
    envs.close()


@pytest.mark.parametrize(("named", "asked", "shown"), [(True, "auto", 0), (True, "show", 1), (False, "hide", 0)])
def test_a_named_env_is_heard_only_on_request(daemon, capsys, named, asked, shown):
    loud = cart(on_start=lambda: print("hello"))
    options = {"wrappers": [lambda env: print("hello") or env]} if named else {}
    with daemon.make("CartPole-v1" if named else loud, env_output=asked, **options) as env:
        env.reset()
    assert capsys.readouterr().out == "[env 0] hello\n" * shown


def test_a_flood_into_a_pipe_that_nobody_reads_blocks_no_step(daemon, monkeypatch):
    reader, writer = os.pipe()
    with daemon.make(cart(lambda: print("flood\n" * 500_000))) as env, open(reader) as heard, open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        for _ in range(20):
            env.reset()
            env.step(0)
        monkeypatch.undo()
        assert heard.readline() == "[env 0] flood\n"


@pytest.mark.parametrize(("transport", "how"), [("local", "breakpoint"), ("grpc", "set_trace")])
def test_a_debugger_answers_the_trainer_and_outlasts_the_deadline(daemon, monkeypatch, capsys, transport, how):
    envs = daemon.make_vec([cart(), cart(stopper(how))], 2, transport=transport, step_timeout=2)
    local = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    envs.reset(seed=0), local.reset(seed=0)
    monkeypatch.setattr(sys, "stdin", Typist("p height + 1\nc\n", seconds=2.5))
    assert (envs.step([0, 1])[0] == local.step([0, 1])[0]).all()
    out = capsys.readouterr().out
    assert "env 1 is in the debugger" in out and "(Pdb) 42\n(Pdb) went on\n" in out
    assert '-> print("went on")' in out or "-> breakpoint()" in out or "-> pdb.set_trace()" in out  # The source.
    envs.close()


def test_a_debugger_works_in_each_constructor_in_turn(daemon, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", Typist("p height\nc\n" * 2))
    daemon.make_vec(cart(on_start=stopper("breakpoint")), 2).close()
    assert capsys.readouterr().out.count("(Pdb) 41\n") == 2


def test_the_deadline_holds_again_once_the_env_goes_on(daemon, monkeypatch):
    stop = stopper("breakpoint")
    monkeypatch.setattr(sys, "stdin", Typist("c\n"))
    with daemon.make(cart(lambda: (stop(), time.sleep(600))), step_timeout=1) as env:
        env.reset()
        with pytest.raises(simd_client.SimulatorTimeout):
            env.step(0)


def test_with_no_input_the_debugger_quits_as_it_would_locally(daemon, monkeypatch):
    monkeypatch.setattr(sys, "stdin", Typist(""))
    with daemon.make(cart(stopper("breakpoint"))) as env:
        env.reset()
        with pytest.raises(simd_client.RemoteError, match="BdbQuit"):
            env.step(0)


def test_a_debugger_that_cannot_reach_the_trainer_says_what_to_do(daemon, monkeypatch):
    monkeypatch.setattr(simd_client.daemons.terminal.debuggers, "invitation", lambda: "of a trainer on another host")
    with daemon.make(cart(stopper("breakpoint"))) as env:
        env.reset()
        with pytest.raises(simd_client.RemoteError, match="simd replay --foreground"):
            env.step(0)


def test_an_env_that_reads_its_input_never_gets_the_trainers(daemon, monkeypatch):
    monkeypatch.setattr(sys, "stdin", Typist("password\n"))
    with daemon.make(cart(lambda: input())) as env:
        env.reset()
        with pytest.raises(EOFError):
            env.step(0)
