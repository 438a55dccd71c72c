"""Decides which environment variables are withheld from workers."""

import os
import re
from collections.abc import Collection

from rayrl import notices

# What the run itself uses to reach the hub, its stores, Ray and W&B. A job's config repeats its variables.
_RUNS_OWN = re.compile(
    r"HF_TOKEN(_PATH)?|HUGGING_?FACE_?HUB_(API_)?TOKEN|WANDB_(API_KEY|IDENTITY_TOKEN_FILE)"
    r"|RAY_(AUTH_TOKEN(_PATH)?|REDIS_PASSWORD|JOB_HEADERS|JOB_CONFIG_JSON_ENV_VAR)"
    r"|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION|SECURITY)_TOKEN|WEB_IDENTITY_TOKEN_FILE|SHARED_CREDENTIALS_FILE"
    r"|CONTAINER_(AUTHORIZATION|CREDENTIALS)_\w+)|GOOGLE_APPLICATION_CREDENTIALS|FSSPEC_\w+"
    r"|AZURE_(STORAGE_\w*(KEY|TOKEN|SECRET|CONNECTION_STRING)|CLIENT_SECRET|FEDERATED_TOKEN_FILE)"
)


def worker_environment(passed: Collection[str]) -> dict[str, str]:
    """Returns the environment for a process that runs users' code:
    without the run's own secrets, but for those that are `passed` on."""
    return {name: value for name, value in os.environ.items() if name in passed or not _RUNS_OWN.fullmatch(name)}


def tell_withheld(code: str, option: str, passed: Collection[str]) -> None:
    """Tells the user which variables their code runs without. Ray's variables go unmentioned: a job always has some."""
    if names := [name for name in os.environ.keys() - worker_environment(passed) if not name.startswith("RAY_")]:
        notices.WITHHELD(code=code, names=", ".join(sorted(names)), option=option)
