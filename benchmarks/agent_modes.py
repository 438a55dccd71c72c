"""Whether the quickest way of sampling on arithmetic is also the quickest on `agent_quickstart`."""

from benchmarks.time_to_accuracy import Task, compare

OFFICE = Task("agent_quickstart", lambda: {"checkpoint.every": 0}, target=0.7, eval_every=1, eval_prompts=100)

if __name__ == "__main__":
    compare(
        "agent_modes",
        f"`agent_quickstart`, to {OFFICE.target:.0%} sampled accuracy",
        ["off", "oversample", "two passes"],
        "`off` is the recipe as it is, and `two passes` adds `learner.passes_per_step` 2. "
        "`oversample` runs at staleness 1.",
        task=OFFICE,
    )
