"""How the members of a torch process group find each other."""

import ipaddress
import socket
import tempfile
from datetime import timedelta

import torch.distributed as dist


class Rendezvous:
    """The store of a process group. Its members reach it by `join(url)`, while this object lives.

    torch's own TCP store listens on every interface, and asks DNS for the name of each client. So this one is
    bound to one address, and on a single machine it is a file.
    """

    def __init__(self, address: str) -> None:
        ip = ipaddress.ip_address(address)
        if ip.is_loopback:
            self._folder = tempfile.TemporaryDirectory(prefix="rayrl-rendezvous-")
            self.url = f"file://{self._folder.name}/store"
            return
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ip.version == 6 else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())
        self.url = f"tcp://{address}:{port}"


def join(url: str, timeout: float) -> dist.Store:
    if url.startswith("file://"):
        store = dist.FileStore(url.removeprefix("file://"))
        store.set_timeout(timedelta(seconds=timeout))
        return store
    address, _, port = url.removeprefix("tcp://").rpartition(":")
    return dist.TCPStore(address, int(port), timeout=timedelta(seconds=timeout))
