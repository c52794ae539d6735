import pytest

from benchmarks import soak

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


def test_no_transition_is_lost_or_wrong_through_faults_of_every_kind(tmp_path):
    tally = soak.soak(faults=36, seed=1, folder=tmp_path)
    assert tally.pop("transitions") > 360 and set(tally) == set(soak.SHARES) and sum(tally.values()) == 36


def test_a_daemon_that_grows_fails_the_soak():
    soak.check_growth([(80, 9, 100)] * 200)
    with pytest.raises(AssertionError, match="grows"):
        soak.check_growth([(80, 9, 100 + sample // 5) for sample in range(200)])
