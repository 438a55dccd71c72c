"""Refuses nodes that the internet can reach: the ports between learners and engines take no password."""

import ipaddress
from collections.abc import Collection

from rayrl.config.cluster import ClusterConfig
from rayrl.errors import UserError


def require_private(addresses: Collection[str], num_learners: int, config: ClusterConfig) -> None:
    """Refuses public `addresses` among the run's nodes, unless one learner on one node has no peers."""
    public = sorted(filter(_is_public, set(addresses)))
    if public and (len(set(addresses)) > 1 or num_learners > 1) and not config.allow_public_addresses:
        raise UserError(
            f"The run's nodes have public addresses ({', '.join(public)}). Learners open ports there that take no "
            "password, and unpickle what arrives, so whoever reaches them can run code. Start each node on a private "
            "address (`ray start --node-ip-address`), or, if a firewall closes all their ports to others, set "
            "cluster.allow_public_addresses."
        )


def _is_public(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_global
    except ValueError:  # a host name, on which no learner can listen
        return False
