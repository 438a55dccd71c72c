"""Pushes the trained model to the Hugging Face Hub."""

import glob
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rayrl import notices
from rayrl.config.run import HubConfig
from rayrl.errors import RunError, UserError
from rayrl.storage import copy, files_in, is_url

COMMIT_TITLE = "Trained with rayrl"  # a file whose last commit has it is ours to replace
# What a push would overwrite, or transformers and vLLM would load in its place or with it.
_WEIGHTS = re.compile(r"[^/]*\.safetensors(\.index\.json)?|adapter_config\.json|adapter/adapter_model\.safetensors")


class Repo(NamedTuple):
    name: str  # with its owner
    private: bool  # it must be


def check_login(config: HubConfig) -> None:
    if config.repo:
        from huggingface_hub import get_token

        if not get_token():
            raise UserError("hub.repo needs a login with write access: run `hf auth login`, or set HF_TOKEN.")


def create_repo(config: HubConfig) -> Repo:
    """Creates and checks the repository. Call it before training, so that what would stop the push shows then."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        repo = Repo(api.create_repo(str(config.repo), private=config.private, exist_ok=True).repo_id, config.private)
        _own_files(api, repo)
    except UserError:
        raise
    except Exception as error:  # the Hub's, or its HTTP library's
        raise UserError(f"hub.repo: {config.repo} cannot be written to: {error}") from None
    return repo


def push(final_dir: Path, repo: Repo) -> None:
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        with tempfile.TemporaryDirectory(prefix="rayrl-push-") as local:
            if not (files := files_in(final_dir)):
                raise FileNotFoundError("that folder is empty")
            folder = Path(local) if is_url(final_dir) else final_dir
            for name in files if is_url(final_dir) else ():
                copy(files[name], folder / name)
            stale = [glob.escape(name) for name in _own_files(api, repo)]  # but for those that are pushed again
            api.upload_folder(
                repo_id=repo.name, folder_path=folder, commit_message=COMMIT_TITLE, delete_patterns=stale or None
            )
    except Exception as error:
        raise RunError(
            f"The model is in {final_dir}, but was not pushed: {str(error).rstrip('.')}. The same command tries again."
        ) from None
    notices.PUSHED(repo=repo.name)


def _own_files(api: Any, repo: Repo) -> list[str]:
    """Returns the files of rayrl's earlier pushes.
    Refuses a repository in which a push would fail, publish the model or harm another."""
    from huggingface_hub.hf_api import RepoFile

    api.auth_check(repo.name, write=True)  # `create_repo` passes any repository that can be read
    if repo.private and not api.repo_info(repo.name).private:
        raise UserError(
            f"hub.repo: {repo.name} is public, so the model would be published. If that is meant, give "
            "`--hub.private false`; else make the repository private, or name another."
        )
    files = [file for file in api.list_repo_tree(repo.name, recursive=True, expand=True) if isinstance(file, RepoFile)]
    own = [file.path for file in files if file.last_commit and file.last_commit.title.startswith(COMMIT_TITLE)]
    if others := [file.path for file in files if _WEIGHTS.fullmatch(file.path) and file.path not in own]:
        raise UserError(
            f"hub.repo: {repo.name} holds a model that rayrl did not push ({others[0]}). Name another repository, or "
            "delete that model's weights from this one."
        )
    return own
