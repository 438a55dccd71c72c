"""A real S3 server on loopback."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

MINIO = shutil.which(
    "minio", path=os.pathsep.join([str(Path(__file__).parents[2] / ".venv/minio/bin"), os.environ["PATH"]])
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def s3_environment():
    """Set before Ray starts, so that every actor has it. Nothing is asked of any other address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
    }


@contextmanager
def running_s3(folder):
    """With the bucket `runs`, at the address in the environment."""
    (folder / "data/runs").mkdir(parents=True)
    address = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    env = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"),
        "HOME": str(folder),
    }
    with subprocess.Popen([MINIO, "server", "--quiet", "--address", address, folder / "data"], env=env) as server:
        try:
            from upath import UPath

            for _ in range(300):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) == 0:
                        break
                time.sleep(0.1)
            yield UPath("s3://runs", use_listings_cache=False)
        finally:
            server.kill()
