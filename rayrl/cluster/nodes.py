"""Asks the cluster's nodes about their GPUs."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrl.config.cluster import ClusterConfig

from .gpus import Gpu, local_gpus


def cluster_gpus(config: ClusterConfig) -> list[Gpu]:
    """Returns the GPUs that the run may be placed on now. A node that joins later, or is slow to answer, is checked
    by the actors that start on it."""
    ask = ray.remote(num_cpus=0)(local_gpus)
    calls = [
        ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            f"The node {node['NodeManagerAddress']}"
        )
        for node in ray.nodes()
        if node["Alive"]
        and node["Resources"].get("GPU")
        and any(labels.items() <= node["Labels"].items() for labels in (config.learner_labels, config.rollout_labels))
    ]
    answered, _ = ray.wait(calls, num_returns=len(calls), timeout=config.health_timeout)
    return [gpu for gpus in ray.get(answered) for gpu in gpus]
