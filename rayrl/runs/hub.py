"""Pushes the trained model to the Hugging Face Hub."""

import tempfile
from pathlib import Path
from typing import Any

from rayrl import notices
from rayrl.config.run import HubConfig
from rayrl.errors import RunError, UserError
from rayrl.models.source import ADAPTER_CONFIG
from rayrl.storage import is_url


def check_login(config: HubConfig) -> None:
    if config.repo:
        from huggingface_hub import get_token

        if not get_token():
            raise UserError("hub.repo needs a login with write access: run `hf auth login`, or set HF_TOKEN.")


def create_repo(config: HubConfig) -> str:
    """Before training, so that a lack of rights shows then. Returns the repository's full name."""
    from huggingface_hub import HfApi

    try:
        return HfApi().create_repo(str(config.repo), private=config.private, exist_ok=True).repo_id
    except Exception as error:  # the Hub's, or its HTTP library's
        raise UserError(f"hub.repo: {config.repo} cannot be written to: {error}") from None


def push(final_dir: Path, repo: str) -> None:
    from huggingface_hub import HfApi

    try:
        with tempfile.TemporaryDirectory(prefix="rayrl-push-") as local:
            if is_url(final_dir):
                remote: Any = final_dir
                remote.fs.get(f"{remote.path}/", local, recursive=True)
            folder = local if is_url(final_dir) else final_dir
            # Weights of an earlier push under other names would be loaded in place of these.
            stale = ["*.safetensors", "model.safetensors.index.json", ADAPTER_CONFIG, "config.json"]
            HfApi().upload_folder(
                repo_id=repo, folder_path=folder, commit_message="Trained with rayrl", delete_patterns=stale
            )
    except Exception as error:
        raise RunError(
            f"The model is in {final_dir}, but was not pushed: {error}. The same command tries again."
        ) from None
    notices.PUSHED(repo=repo)
