import os
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from rayrl.cluster.connect import connect
from tests.integration.object_store import MINIO, running_s3, s3_environment
from tests.integration.warm.actor_pool import reusing_actors


@pytest.fixture(scope="package", autouse=True)
def warm_cluster():
    with patch.dict(os.environ, s3_environment()), connect(), reusing_actors():
        yield


@pytest.fixture(scope="package")
def at_the_end():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="package")
def bucket(tmp_path_factory):
    if not MINIO:
        pytest.skip("needs MinIO's server: `minio` on the PATH")
    with running_s3(tmp_path_factory.mktemp("s3")) as bucket:
        yield bucket
