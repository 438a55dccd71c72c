"""Makes distilgpt2 more positive, with a sentiment classifier as the reward."""

import random

import rayrl

SUBJECTS = ["movie", "book", "meal", "hotel", "concert", "game", "show", "trip", "album", "play", "class", "service"]
OPENINGS = ["The {} was", "I thought the {}", "This {} is", "After the {}, I", "Honestly, that {}", "My last {} felt"]


def main(overrides=None):
    rows = [{"prompt": opening.format(subject)} for subject in SUBJECTS for opening in OPENINGS]
    random.Random(0).shuffle(rows)
    options = {
        "algo": "grpo",
        "model.name": "distilbert/distilgpt2",
        "output_dir": "runs/reward_model",
        "max_steps": 15,
        "data.chat_template": "plain",
        "reward.functions": ["reward_model"],
        "reward.model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",  # POSITIVE is the good class
        "sampling.prompts_per_step": 8,
        "sampling.max_new_tokens": 16,
        "optim.lr": 5e-5,
        "eval.samples": 8,
    }
    config = rayrl.load_config(None, options | (overrides or {}))
    result = rayrl.train(config, dataset=rows[16:], eval_dataset=rows[:16])
    print(f"Mean positivity: {result.initial_metrics['eval/accuracy']:.2f} -> {result.metrics['eval/accuracy']:.2f}")
    return result


if __name__ == "__main__":
    main()
