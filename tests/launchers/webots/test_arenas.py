import numpy as np

from simd.config.loader import tomllib
from tests.launchers.webots.support import newest
from tests.support.daemon import ROOT

EXAMPLE = ROOT / "examples/webots"


@newest
def test_the_examples_arenas_share_a_webots(serve):
    entry = tomllib.loads((EXAMPLE / "simd.toml").read_text())["envs"]["arenas"]
    daemon = serve(**{**entry, "world": str(EXAMPLE / entry["world"]), "path": []})
    with daemon.make_vec("w", 6) as envs:
        assert sorted(instance["batch_size"] for instance in daemon.admin.instances()) == [2, 4]
        offsets, arrivals = envs.reset(seed=0)[0], np.zeros(6, int)
        assert len(np.unique(offsets, axis=0)) == 6
        for _ in range(60):
            offsets, _, terminated, *_ = envs.step(offsets / np.linalg.norm(offsets, axis=1, keepdims=True))
            arrivals += terminated
        assert arrivals.tolist() == [2] * 6
