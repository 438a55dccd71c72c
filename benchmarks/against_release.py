"""Wall time to 28% sampled accuracy with the quickstart's settings, beside the first release at its quickest."""

from benchmarks.time_to_accuracy import RELEASE, TARGET, compare

if __name__ == "__main__":
    compare(
        "against_release",
        f"The quickstart beside the first release, to {TARGET:.0%} sampled accuracy",
        [RELEASE, "quickstart"],
        f"Commit {RELEASE} runs on the same libraries, and both in mode `off` at staleness 0.",
        seeds=range(10, 15),  # nothing was tuned on these
    )
