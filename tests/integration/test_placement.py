"""Bundles, ranks and visible devices, on a real Ray cluster of several nodes whose GPUs are only logical."""

import asyncio
import functools
import os
from types import SimpleNamespace

import pytest
import ray
from ray._private import ray_constants
from ray.cluster_utils import Cluster

from rayrl import load_config
from rayrl.cluster.connect import local_environment
from rayrl.cluster.placement import Resources, place_actors
from rayrl.sessions.wiring import ActorFactory, reserve

NODES = {"one": [1], "two": [2], "eight": [8], "pair": [1, 1], "many": [8, 8, 8, 8]}


@pytest.fixture(scope="module")
def start_nodes():
    """`start_nodes(pool)` adds that pool's nodes to the cluster, once."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in local_environment().items():
            patch.setenv(name, value)
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        small = {"object_store_memory": 80 << 20}
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
        try:
            ray.init(address=cluster.address, log_to_driver=False)
            yield functools.cache(
                lambda pool: [
                    cluster.add_node(num_cpus=4, num_gpus=n, labels={"pool": pool}, **small) for n in NODES[pool]
                ]
            )
        finally:
            ray.shutdown()
            cluster.shutdown()


def locate(start_nodes, pool, options, reward_model=False):
    """The node and visible GPUs of each engine, each learner and each reward actor."""
    start_nodes(pool)
    labels = {"cluster.learner_labels": {"pool": pool}, "cluster.rollout_labels": {"pool": pool}}
    config = load_config(None, labels | options | {"cluster.wait_for_resources": 60})
    placement = place_actors(config, Resources((4,) * len(NODES[pool]), tuple(NODES[pool])), reward_model=reward_model)

    asks_for_rewards = "reward.num_actors" in options

    @ray.remote
    class Probe:
        def where(self):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
            return ray.get_runtime_context().get_node_id(), [gpu for gpu in visible.split(",") if gpu]

    async def place():
        async with reserve(config, placement) as group:
            factory = ActorFactory(SimpleNamespace(config=config), placement, group, None)
            roles = [
                [factory.engine_options("engine", index) for index in range(placement.num_engines)],
                [factory.learner_options("learner", rank) for rank in range(placement.num_learners)],
                [factory.scorer_options("reward", index) for index in range(placement.num_scorers * asks_for_rewards)],
            ]
            actors = [[Probe.options(**options).remote() for options in role] for role in roles]
            return [ray.get([actor.where.remote() for actor in role]) for role in actors]

    return asyncio.run(place())


@pytest.mark.parametrize(
    ("pool", "width", "num_engines", "num_learners"),
    [("two", 1, 1, 1), ("eight", 2, 2, 4), pytest.param("many", 8, 2, 16, marks=pytest.mark.slow)],
)
def test_each_gpu_has_one_owner(start_nodes, pool, width, num_engines, num_learners):
    engines, learners, _ = locate(start_nodes, pool, {"rollout.tensor_parallel": width})
    assert [len(gpus) for _, gpus in engines] == [width] * num_engines
    assert [len(gpus) for _, gpus in learners] == [1] * num_learners
    assert len({(node, gpu) for node, gpus in engines + learners for gpu in gpus}) == sum(NODES[pool])


@pytest.mark.parametrize(("pool", "width"), [("one", 1), ("two", 2)])
def test_colocated_engines_sit_beside_their_learners(start_nodes, pool, width):
    ((engine_node, engine_gpus),), learners, _ = locate(start_nodes, pool, {"rollout.tensor_parallel": width})
    assert engine_gpus == []  # it is handed its learners' when it starts
    assert sorted(learners) == [(engine_node, [str(gpu)]) for gpu in range(width)]


def test_a_reward_models_gpu_is_reserved_with_the_others(start_nodes):
    roles = locate(start_nodes, "eight", {"reward.num_actors": 1, "rollout.tensor_parallel": 6}, reward_model=True)
    assert [len(role) for role in roles] == [1, 1, 1] and len({node for role in roles for node, _ in role}) == 1
    assert sorted(int(gpu) for role in roles for _, gpus in role for gpu in gpus) == list(range(8))


@pytest.mark.slow
def test_reward_actors_stay_beside_the_controller_unless_they_are_spread(start_nodes):
    engines, learners, spread = locate(start_nodes, "pair", {"reward.num_actors": 2, "reward.spread": True})
    assert sorted(node for node, _ in spread) == sorted(node for node, _ in engines + learners)
    *_, at_home = locate(start_nodes, "pair", {"reward.num_actors": 1})
    assert at_home == [(ray.get_runtime_context().get_node_id(), [])]
