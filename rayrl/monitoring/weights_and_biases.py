"""Sends a run's metrics to Weights & Biases."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rayrl.errors import UserError
from rayrl.records import Metrics
from rayrl.runs import RunFolder


def check_wandb() -> None:
    """Refuses a run that would find no W&B or no login. It sends nothing, whereas `wandb.login` asks the server."""
    try:
        import wandb
        from wandb.sdk import wandb_setup
        from wandb.sdk.lib.wbauth import read_netrc_auth
    except ImportError as error:
        raise UserError(f"log.wandb_project needs Weights & Biases ({error}): pip install 'wandb>=0.30'") from None
    try:
        settings = wandb_setup.singleton().settings
        needs_none = settings.mode in ("offline", "dryrun", "disabled")
        if needs_none or settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url):
            return
    except (wandb.Error, ValueError) as error:
        raise UserError(f"log.wandb_project: Weights & Biases cannot read its settings: {error}") from None
    wandb.teardown()  # so that it reads the environment again, if this process tries again
    raise UserError("log.wandb_project needs a login: run `wandb login`, or set WANDB_API_KEY, or WANDB_MODE=offline.")


@contextmanager
def wandb_logging(project: str, run: RunFolder) -> Iterator[Callable[[int, Metrics], None]]:
    """Yields a function that logs one step. A resumed run continues the same W&B run."""
    import wandb

    id_file = run.path / "wandb-id"
    if not id_file.exists():
        id_file.write_text(secrets.token_hex(8))
    # W&B would otherwise upload the command line and the terminal's output, which may hold secrets.
    settings = wandb.Settings(console="off", x_disable_meta=True, quiet=True)
    try:
        session = wandb.init(
            project=project,
            name=run.path.name,
            id=id_file.read_text(),
            resume="allow",
            dir=run.logs_dir,
            config=run.options,
            settings=settings,
        )
    except wandb.Error as error:
        raise UserError(f"log.wandb_project: Weights & Biases did not start: {error}") from None
    with session:
        # W&B drops rows whose own step goes back, as ours does after a restart, so ours is a metric.
        session.define_metric("*", step_metric="step")
        yield lambda step, metrics: session.log({"step": step, **metrics})
