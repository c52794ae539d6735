import re
from pathlib import Path

import pytest

from simd.config.loader import load
from simd.errors import SetupError
from simd.simulators.launchers import ENV_TYPES
from simd_client.text import parse_duration, parse_size
from tests.support.daemon import ROOT

SAMPLE = """
[resources]
memory = "48GB"

[defaults]
step_timeout = 5
environment = { A = 1 }

[envs.fetch-push]
simulator = "mujoco"
python = "~/venvs/fetch/bin/python"
id = "gymnasium_robotics:FetchPush-v4"
path = "lab"
kwargs = { reward_type = "dense" }
memory_limit = "2 GiB"
environment = { B = "two" }
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "simd.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / "simd.toml", ENV_TYPES)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, tmp_path, encoding, newline):
    config = read(SAMPLE.replace("\n", newline).encode(encoding))
    env = config.envs["fetch-push"]
    assert (config.resources.memory, env.memory_limit, env.step_timeout) == (48 * 10**9, 2**31, 5)
    assert (env.python, env.path) == (str(Path.home() / "venvs/fetch/bin/python"), [tmp_path / "lab"])
    assert env.environment == {"A": "1", "B": "two"}


def test_sizes_and_times_are_read_as_people_type_them():
    sizes = {"2GB": 2e9, "2 GiB": 2**31, "2g": 2**31, "2gb": 2e9, " 1.5 MB ": 1.5e6, "512Mi": 2**29, 10**9: 1e9}
    assert {text: parse_size(text) for text in sizes} == sizes
    times = {30: 30, "30": 30, "30s": 30, "1.5 min": 90, "250ms": 0.25, "2H": 7200, 0.5: 0.5}
    assert {text: parse_duration(text) for text in times} == times


@pytest.mark.parametrize("value", ["", "GB", "-1GB", "1,5GB", "2 parsecs", True, float("nan"), float("inf"), [1]])
def test_what_is_neither_a_size_nor_a_time_is_refused(value):
    for parse in (parse_size, parse_duration):
        with pytest.raises(ValueError, match="is not a"):
            parse(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[envs.a]\nid = "X"\nmemroy = "1GB"', "envs.a.memroy: unknown key; did you mean 'memory'?"),
        ('[envs.a]\nid = "X"\nmemory = 600', 'envs.a.memory: 600 would mean 600 bytes; add a unit, as in "600MB"'),
        ('[envs.a]\nid = "X"\nstep_timeout = "soon"', "envs.a.step_timeout: 'soon' is not a duration"),
        ('[envs.a]\nid = "X"\nstep_timeout = 0', "envs.a.step_timeout: Input should be greater than 0"),
        ('[envs.a]\nid = "X"\naction_chunk = true', "envs.a.action_chunk: it takes a whole number, not true"),
        ('[envs.a]\nid = "X"\ngpu = "fast"', "envs.a.gpu: 'fast' is not a GPU"),
        ('[envs.a]\nfactory = "lab.make"', "envs.a.factory: 'lab.make' is not of the form"),
        ("[envs.a]", "envs.a: give either `id`"),
        ('[envs.a]\nsimulator = "gazebo"', "envs.a.simulator: 'gazebo' is not one of gym, mujoco"),
        ('[envs."a b"]\nid = "X"', "envs.a b: a name holds only"),
        ('[envs]\nid = "X"', "envs.id: write each env as a table"),
        ('[envs.a]\nid = "X"\nwrappers = [{ name = "a:B", kwarg = 1 }]', "0.kwarg: unknown key; did you mean 'kwargs'"),
        ('[[envs.a.processes]]\ncommand = ["a"]\nready.prot = 1', "0.ready.prot: unknown key; did you mean 'port'?"),
        ("[envs.a.action_space.spaces.n]\nshap = 1", "spaces.n.shap: unknown key; did you mean 'shape'?"),
        ("[resource]\nmemory = 1", "resource: unknown key; did you mean 'resources'?"),
        ("[server]\nrestrict = true", "server.restrict: unknown key here; it belongs in the top of the file"),
        ("[resources]\nmemory = 48GB", "at line 2"),
        ("version = 2", "version: this simd reads version 1"),
        (b"# caf\xe9", "line 1 is not UTF-8"),
    ],
)
def test_an_error_gives_file_key_and_cause(read, tmp_path, text, message):
    with pytest.raises(SetupError) as caught:
        read(text)
    assert str(caught.value).startswith(f"{tmp_path / 'simd.toml'}: ") and message in str(caught.value)


def test_the_examples_in_the_docs_are_valid(read):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    examples = [text for page in pages for text in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]
    assert len([read(text) for text in examples if re.search(r"^\[", text, re.MULTILINE)]) > 3
