"""Options of the engines and of the cluster that a run lives on."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rayrl.section import Section

# The arguments of vLLM's engine that training depends on.
SET_BY_RAYRL = {
    *("model", "revision", "trust_remote_code", "dtype", "tensor_parallel_size", "distributed_executor_backend"),
    *("logprobs_mode", "scheduling_policy", "worker_extension_cls", "weight_transfer_config"),
    *("enable_lora", "max_loras", "enable_sleep_mode"),
}


class RolloutConfig(Section):
    engine: Literal["vllm", "transformers"] | None = None
    """What generates. Default: vLLM if it is installed."""
    num_actors: PositiveInt | None = None
    """Rollout actors, each with one engine. Default: as many as half the GPUs hold, or 1 on CPU."""
    tensor_parallel: PositiveInt = 1
    """GPUs per engine, all on one node."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The engines' type. `auto` is the learner's."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """Share of a GPU that vLLM takes. Default: 0.85, or 0.4 when colocated."""
    max_logprob_gap: PositiveFloat | None = None
    """Stop if an engine's log-probs differ from the learner's by more than this, on average, after a sync.
    Default: 0.01 when both use float32, else 0.5."""
    engine_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further vLLM engine arguments, each given as `--rollout.engine_kwargs.NAME VALUE`."""

    def gpu_share(self, colocated: bool) -> float:
        return self.gpu_memory_utilization or (0.4 if colocated else 0.85)


class ClusterConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs if the cluster has any now. Say `cuda` on a cluster that scales up from none."""
    colocate: bool | None = None
    """Engines and learners take turns on the same GPUs or cores. Default: only with one GPU or under 4 cores."""
    threads: PositiveInt | None = None
    """CPU threads per engine and per learner. Default: the cores, shared among the actors that compute at once."""
    rollout_labels: dict[str, str] = Field(default_factory=dict)
    """Ray node labels that a rollout actor's node must have, each as `--cluster.rollout_labels.NAME VALUE`."""
    learner_labels: dict[str, str] = Field(default_factory=dict)
    """The same for learners."""
    dashboard: bool = False
    """Start Ray's dashboard with a local cluster."""
    allow_public_addresses: bool = False
    """Run on nodes with public addresses. Only a firewall then keeps others from running code in the learners."""
    wait_for_resources: PositiveFloat = 20
    """Seconds to wait for the GPUs and CPUs. Raise it to give an autoscaler time."""
    max_restarts: NonNegativeInt = 3
    """How often one actor, or the learners, may be restarted without a new checkpoint in between."""
    health_timeout: PositiveFloat = 120
    """Seconds after which an actor that does not answer is taken for dead."""
    sync_timeout: PositiveFloat = 900
    """Seconds that a weight sync may take."""
    timeout: PositiveFloat = 3600
    """Seconds without progress after which an actor is taken for hung. Loading a model must fit within it."""
