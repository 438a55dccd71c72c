"""The check of W&B's login, with a stand-in, since W&B is an extra. test_report_wandb.py has the real one."""

import sys
from unittest.mock import Mock

import pytest

import rayrl
from rayrl.errors import UserError
from rayrl.prepare import preflight


@pytest.mark.parametrize("given", [{}, {"api_key": "key"}, {"mode": "offline"}, {"netrc": "key"}], ids=str)
def test_a_missing_login_is_refused_before_the_model_is_looked_at(monkeypatch, given):
    settings = Mock(**{"mode": "online", "api_key": None, "identity_token_file": None} | given)
    wandb = Mock(**{"wandb_setup.singleton.return_value.settings": settings})
    wandb.read_netrc_auth.return_value = given.get("netrc")
    for name in ("wandb", "wandb.sdk", "wandb.sdk.lib.wbauth"):
        monkeypatch.setitem(sys.modules, name, wandb)
    monkeypatch.setattr(preflight, "check_environment", Mock())
    monkeypatch.setattr(preflight, "prepare_agent", Mock(side_effect=UserError("it went on")))
    with pytest.raises(UserError, match="it went on" if given else "wandb login"):
        preflight.prepare(rayrl.load_config(None, {"model.name": "unused", "log.wandb_project": "p"}))
