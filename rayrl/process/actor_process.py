"""Prepares the process of an actor: its logs, its network interface and what Ray's dashboard shows of it."""

import logging
import os
import sys
import tempfile
import time
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import IO

import psutil
import ray
from ray.util.metrics import Gauge

from rayrl.errors import UserError
from rayrl.notices import logger
from rayrl.redaction import mask

from . import progress
from .log_copier import start_copier

News = tuple[int, str] | tuple[Path, bytes]  # a message with its level, or output for a log that its node cannot see
Heartbeat = tuple[list[News], int]  # and the progress

LOGS_ARE_LOCAL = "RAYRL_LOGS_ARE_LOCAL"  # set if only the controller's node need see the logs' folder
MAX_RELAYED_BYTES = 1 << 20  # at one ping
RECENT_BYTES = 1 << 20


class ActorProcess:
    """The base of every actor. It collects what is logged for the user: `_prepare` first, `_report` at each ping."""

    def __init__(self, name: str, logs_dir: Path | None) -> None:
        self._name, self._logs_dir = name, logs_dir
        self._address: str = ray.util.get_node_ip_address()
        self._shown_version: int | None = None  # of the policy that the actor holds
        self._gauge = Gauge("rayrl_actor_policy_version", "The policy version that an actor holds", ("actor",))
        self._spool: tuple[Path, IO[bytes]] | None = None  # a log that this node cannot see, and what is to go there
        self._log = BufferingHandler(capacity=sys.maxsize)
        logger.addHandler(self._log)
        logger.setLevel(logging.INFO)

    def __repr__(self) -> str:
        return self._name

    def _prepare(self) -> None:
        self._use_nodes_interface()
        self._copy_output(self._logs_dir)
        self._show("starting")

    def _show(self, state: str, version: int | None = None) -> None:
        """Prints the actor's state for its page in Ray's dashboard, since Ray fixes its label when it starts."""
        self._shown_version = self._shown_version if version is None else version
        held = "" if self._shown_version is None else f", policy version {self._shown_version}"
        print(f"{time.strftime('%F %T')} {self._name}: {state}{held}", flush=True)

    def _report(self) -> Heartbeat:
        """Returns the new messages, and renews the gauge: Ray forgets one that is not set."""
        if self._shown_version is not None:
            self._gauge.set(self._shown_version, {"actor": self._name})
        records, self._log.buffer = self._log.buffer, []
        news: list[News] = [(record.levelno, mask(record.getMessage())) for record in records]
        if self._spool and (output := self._spool[1].read(MAX_RELAYED_BYTES)):
            news.append((self._spool[0], output))
        return news, progress.count

    def _recent_output(self) -> str:
        """Returns the end of what this actor and its children have printed, without that of any that it replaced."""
        if not self._output.is_file():
            return ""
        with self._output.open("rb") as file:
            file.seek(max(self._output_start, file.seek(0, os.SEEK_END) - RECENT_BYTES))
            return file.read().decode(errors="replace")

    def _use_nodes_interface(self) -> None:
        """Points gloo and vLLM at the node's address. gloo would trust the host name, which often points to loopback,
        and vLLM would find its own by way of a public address."""
        os.environ.setdefault("VLLM_HOST_IP", self._address)
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self._address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                if interface == "lo":
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    def _copy_output(self, logs_dir: Path | None) -> None:
        """Copies the output of this process and its children, masked, to the run's folder as well as to Ray's log."""
        path = logs_dir and logs_dir / f"{self._name}.log"
        if path and not path.parent.is_dir():
            if LOGS_ARE_LOCAL not in os.environ:
                raise UserError(
                    f"The node {self._address}, which runs {self._name}, cannot see the run's folder "
                    f"{path.parents[1]}. Set output_dir to a path on storage that all nodes share."
                )
            self._spool = path, tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # nameless, so no death leaves it
            path = Path(f"/proc/{os.getpid()}/fd/{self._spool[1].fileno()}")
        self._copier = start_copier(path)
        self._output = path or Path(f"/proc/{self._copier.pid}/fd/1")  # the second is Ray's log
        self._output_start = self._output.stat().st_size if self._output.is_file() else 0
        assert self._copier.stdin is not None
        for stream in (1, 2):
            os.dup2(self._copier.stdin.fileno(), stream)
