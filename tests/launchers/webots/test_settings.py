import shutil

import pytest

from simd.config import loader
from simd.errors import SetupError, SpawnFailed
from simd.simulators.launchers import ENV_TYPES
from simd.simulators.webots.launcher import install
from simd.supervision import spawn_request
from simd_client.wire import link
from tests.launchers.webots import stand_in
from tests.launchers.webots.support import WORLD


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    monkeypatch.delenv("WEBOTS_HOME", raising=False)
    stand_in.install(tmp_path / "webots", "R2025a")

    def run(request=(), **settings):
        entry = {"simulator": "webots", "home": "webots", "world": str(WORLD), "factory": "a:b", **settings}
        entry = {key: value for key, value in entry.items() if value is not None}
        config = loader.parse({"envs": {"w": entry}}, ENV_TYPES, "simd.toml", tmp_path)
        return spawn_request.resolve(spawn_request.SpawnRequest(env="w", **dict(request)), config)

    return run


@pytest.mark.parametrize("text", ["R2020b", "R2020b revision 1\n", "R2020b-rev1"])
def test_the_release_is_read_in_each_of_its_forms(tmp_path, text):
    assert install.find(stand_in.install(tmp_path / "w", text)).release == "R2020b"


def test_the_install_is_found_by_variable_or_on_path(tmp_path, monkeypatch):
    homes = [stand_in.install(tmp_path / name, "R2025a") for name in ("named", "on-path")]
    (tmp_path / "webots").symlink_to(homes[1] / "webots")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("WEBOTS_HOME", str(homes[0]))
    assert install.find(None).home == homes[0]
    monkeypatch.delenv("WEBOTS_HOME")
    assert install.find(None).home == homes[1]


def test_a_missing_webots_is_refused_with_install_advice(resolve, monkeypatch):
    monkeypatch.setattr(install, "_search", lambda: None)
    with pytest.raises(SpawnFailed, match=r"Webots is not installed.*snap install webots"):
        resolve(home=None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"home": "nowhere"}, "nowhere does not exist"),
        ({"home": "webots/webots"}, r'not a Webots install.*Set home = ".*/webots"'),
        ({"home": "old"}, "is R2019b, and simd needs R2020a"),
        ({"world": "none.wbt"}, r"cannot read the world .*none\.wbt: No such file"),
        ({"world": "."}, r"ends in \.wbt"),
        ({"world": "commented.wbt"}, "no robot .* has an extern controller"),
        ({"world": "two.wbt"}, "2 robots .* Name the env's own as `robot`"),
        ({"world": "two.wbt", "robot": "seeker"}, "wait for ever for the extern robot 'rival'.*synchronization FALSE"),
        ({"robot": "finder"}, "extern robot 'seeker', as the env controls 'finder'. Check `robot`"),
        ({"gpu": "none", "prefix": "env vglrun"}, "forbids a GPU"),
        ({"gpu": "any"}, "Xvfb renders in software"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(resolve, tmp_path, settings, message):
    stand_in.install(tmp_path / "old", "R2019b")
    (tmp_path / "commented.wbt").write_text(WORLD.read_text().replace("controller", "# controller"))
    (tmp_path / "two.wbt").write_text(WORLD.read_text() + 'Robot { name "rival" controller "<extern>" }\n')
    with pytest.raises(SpawnFailed, match=message):
        resolve(**settings)


@pytest.mark.parametrize(
    ("release", "saved_by", "consoles", "is_refused"),
    [
        ("R2022a", "R2022a", [], True),
        ("R2020b", "R2020b", ["Console:All Controllers:All", "Errors:All:Error"], True),
        ("R2022a", "R2021a", ["Errors:All:Error", "Console:All:All"], False),
        ("R2022a", "R2020a", [], False),
        ("R2022a", "R2023b", [], False),
        ("R2022b", "R2022a", [], False),
    ],
)
def test_a_layout_that_would_hide_webots_faults_is_refused(resolve, tmp_path, release, saved_by, consoles, is_refused):
    settings = {"home": str(stand_in.install(tmp_path / release, release)), "world": shutil.copy(WORLD, tmp_path)}
    layout = tmp_path / ".beacon.wbproj"
    lines = [f"Webots Project File version {saved_by}", *(f"consoles: {console}" for console in consoles), ""]
    layout.write_bytes("\r\n".join(lines).encode())
    if is_refused:
        with pytest.raises(SpawnFailed, match=rf"lost node or controller.*{layout}.*Delete that file"):
            resolve(**settings)
        layout.unlink()
    resolve(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"world": None}, "world: this key is required"),
        ({"factory": None}, "give either `id`"),
        ({"ports": [2000, 1500]}, "the first port and then the last"),
        ({"flags": ["--port=1234"]}, "set `ports`"),
        ({"displays": ["0"]}, "is not a display"),
    ],
)
def test_bad_settings_name_their_key(resolve, settings, message):
    with pytest.raises(SetupError, match=message):
        resolve(**settings)


def test_a_number_of_envs_for_each_process_is_refused_and_auto_gives_a_process_each(resolve):
    request = {"count": 500, "lease": True, "link": link.VERSION}
    with pytest.raises(SpawnFailed, match="one simulator for each process"):
        resolve({**request, "envs_per_process": 2})
    assert resolve({**request, "envs_per_process": "auto"}).group_sizes == [1] * 500
