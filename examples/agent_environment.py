"""A game: guess a number from 1 to 9, with a hint after each try."""

import re

import rayrl


class Guess:
    def reset(self, secret):  # the row's column of that name
        self.secret = secret
        return "Guess my number from 1 to 9. Reply with one digit."

    def step(self, action):
        digit = re.search(r"\d", action)
        if not digit:
            return "That is no digit. Try again.", -0.1, False
        if int(digit[0]) == self.secret:
            return "", 1.0, True
        return "Higher." if int(digit[0]) < self.secret else "Lower.", 0.0, False


def main(overrides=None):
    options = {
        "output_dir": "runs/agent_environment",
        "max_steps": 15,
        "agent.max_turns": 4,
        "sampling.max_new_tokens": 8,
    }
    config = rayrl.load_config("quickstart", options | (overrides or {}))
    rows = [{"secret": secret} for secret in range(1, 10)]
    result = rayrl.train(config, environment=Guess, dataset=rows, eval_dataset=rows)
    print(f"Mean score: {result.initial_metrics['eval/accuracy']:.2f} -> {result.metrics['eval/accuracy']:.2f}")
    return result


if __name__ == "__main__":
    main()
