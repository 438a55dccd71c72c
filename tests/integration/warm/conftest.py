from contextlib import ExitStack

import pytest

from rayrl.cluster.connect import connect
from tests.integration.warm.actor_pool import reusing_actors


@pytest.fixture(scope="package", autouse=True)
def warm_cluster():
    with connect(), reusing_actors():
        yield


@pytest.fixture(scope="package")
def at_the_end():
    with ExitStack() as stack:
        yield stack
