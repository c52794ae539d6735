import functools

import pytest

import simd_client
from tests.support.waiting import wait_until


@pytest.fixture
def evaluate(daemon):
    yield functools.partial(simd_client.evaluate, **daemon.keywords, parallel=1, quiet=True)
    wait_until(lambda: not daemon.admin.instances(), what=daemon.admin.instances)
