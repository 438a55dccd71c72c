"""Every algorithm written out the slow way: float64, one sequence at a time, and no code from rayrl.

A group is a dict with a `prompt` (token ids) and `completions`. A completion is a dict with `tokens`, `mask`,
`reward`, `sampler` (log-probs) and `truncated`.
"""

import statistics
from collections import Counter

import torch
from transformers import AutoModelForCausalLM

CLIPS = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}


def load(folder, weights=None):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    )
    if weights is not None:
        for name, parameter in model.named_parameters():
            parameter.data.copy_(torch.as_tensor(weights[name]))
    return model.eval()


def distributions(model, prompt, tokens, temperature=1.0):
    """The log-probs of the whole vocabulary at each of `tokens`."""
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return (logits.double() / temperature).log_softmax(-1)


def as_sampled(logprobs, token, top_k=0, top_p=1.0):
    """A token's log-prob among those that top-k and then top-p keep, and itself."""
    ranked = sorted(enumerate(logprobs.exp().tolist()), key=lambda pair: -pair[1])[: top_k or None]
    total, mass, kept = sum(p for _, p in ranked), 0.0, {token}
    for candidate, p in ranked:
        if mass < top_p:
            kept.add(candidate)
        mass += p / total
    return logprobs[token] - logprobs[sorted(kept)].logsumexp(0)


def sequences(algo, groups, mask_truncated=False):
    """(prompt, completion, advantage) of all that is trained on, in order."""
    rows = []
    for group in groups:
        scored = [c for c in group["completions"] if c["reward"] is not None]
        rewards = [c["reward"] for c in scored]
        for i, completion in enumerate(scored):
            if algo == "sft":
                advantage = None
            elif algo == "rloo":
                advantage = rewards[i] - statistics.mean(rewards[:i] + rewards[i + 1 :])
            elif algo in ("dr_grpo", "reinforce_pp"):
                advantage = rewards[i] - statistics.mean(rewards)
            else:
                advantage = (rewards[i] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            if any(completion["mask"]) and not (mask_truncated and completion["truncated"]):
                rows.append((group["prompt"], completion, advantage))
    if algo == "reinforce_pp":
        per_token = [advantage for _, c, advantage in rows for trained in c["mask"] if trained]
        mean, std = statistics.mean(per_token), statistics.pstdev(per_token)
        rows = [(prompt, c, (advantage - mean) / (std + 1e-6)) for prompt, c, advantage in rows]
    return rows


def token_loss(algo, rows, policy, old, start, options):
    """The loss of one update, and counts of its tokens by kind. `options` has dotted config keys."""
    temperature = options.get("sampling.temperature", 1.0) if algo != "sft" else 1.0
    top_k, top_p = options.get("sampling.top_k", 0), options.get("sampling.top_p", 1.0)
    low, high = CLIPS.get(algo, (0.2, 0.2))
    sums, lengths, counts = [], [], Counter()
    for prompt, completion, advantage in rows:
        tokens = completion["tokens"]
        now = distributions(policy, prompt, tokens, temperature)
        with torch.no_grad():
            before = distributions(old, prompt, tokens, temperature)
            first = distributions(start, prompt, tokens, temperature) if "loss.kl_coeff" in options else None
        trained = [(t, token) for t, token in enumerate(tokens) if completion["mask"][t]]
        geometric_mean = torch.stack([now[at] - before[at] for at in trained]).mean().exp().detach()
        terms = []
        for at in trained:
            if algo == "sft":
                terms.append(now[at])
                continue
            ratio = r = (now[at] - before[at]).exp()
            if algo == "gspo":
                r = geometric_mean * now[at].exp() / now[at].exp().detach()
            if algo == "cispo":
                cap = options.get("loss.cispo_cap", 5.0)
                term = min(r.item(), cap) * advantage * now[at]
                counts["high"] += r.item() > cap
            else:
                term = torch.minimum(r * advantage, r.clamp(1 - low, 1 + high) * advantage)
                counts["high"] += advantage > 0 and r.item() > 1 + high
                counts["low"] += advantage < 0 and r.item() < 1 - low
                if advantage < 0 and "loss.dual_clip" in options:
                    counts["dual"] += r.item() > options["loss.dual_clip"]
                    term = term.clamp(min=options["loss.dual_clip"] * advantage)
            if first is not None:
                d = now[at] - first[at]
                k3 = (-d).exp() - 1 + d
                kl = {"k2": d**2 / 2, "k3": k3, "ratio_k3": ratio * k3}[options.get("loss.kl_estimator", "ratio_k3")]
                term = term - options["loss.kl_coeff"] * kl
            term = term - options.get("loss.entropy_coeff", 0) * (now[at[0]].exp() * now[at[0]]).sum()
            weight = (as_sampled(before[at[0]], at[1], top_k, top_p) - completion["sampler"][at[0]]).exp().item()
            counts["capped"] += weight > 2
            terms.append(term * min(weight, 2))
        sums.append(sum(terms))
        lengths.append(len(terms))
    if algo in ("grpo", "gspo", "rloo"):
        return -sum(total / length for total, length in zip(sums, lengths, strict=True)) / len(rows), counts
    if algo == "dr_grpo":
        return -sum(sums) / (len(rows) * options["sampling.max_new_tokens"]), counts
    return -sum(sums) / sum(lengths), counts


def pair_loss(groups, policy, start, options):
    """DPO on each group's best and worst completion."""
    beta, smoothing = options.get("loss.dpo_beta", 0.1), options.get("loss.label_smoothing", 0.0)
    temperature = options.get("sampling.temperature", 1.0)

    def log_ratios(prompt, completion):
        tokens = completion["tokens"]
        now, first = (distributions(model, prompt, tokens, temperature) for model in (policy, start))
        return (now - first.detach())[range(len(tokens)), tokens][torch.tensor(completion["mask"])]

    total = 0
    for group in groups:
        scored = [c for c in group["completions"] if c["reward"] is not None]
        best, worst = max(scored, key=lambda c: c["reward"]), min(scored, key=lambda c: c["reward"])
        if best["reward"] == worst["reward"]:
            continue
        chosen, rejected = log_ratios(group["prompt"], best), log_ratios(group["prompt"], worst)
        if options.get("loss.dpo_loss") == "ipo":
            total += (chosen.mean() - rejected.mean() - 1 / (2 * beta)) ** 2
        else:
            p = torch.sigmoid(beta * (chosen.sum() - rejected.sum()))
            total += -(1 - smoothing) * p.log() - smoothing * (1 - p).log()
    return total / len(groups)


def gradient(loss, model):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))


def _adapters(weights):
    """The names of each adapted layer's weight, A and B."""
    layers = [name.removesuffix(".base_layer.weight") for name in weights if name.endswith(".base_layer.weight")]
    return [(f"{at}.weight", f"{at}.lora_A.default.weight", f"{at}.lora_B.default.weight") for at in layers]


def merge_lora(weights, scale):
    """A plain model's weights: W + scale B A."""
    merged = {name.replace(".base_layer.", "."): value for name, value in weights.items()}
    return merged | {w: merged[w] + scale * weights[b] @ weights[a] for w, a, b in _adapters(weights)}


def lora_gradient(of_merged, weights, scale):
    """By the chain rule, from the gradient of the merged weights. All else is frozen."""
    found = {name: torch.zeros(value.shape) for name, value in weights.items()}
    for w, a, b in _adapters(weights):
        found[a] = scale * torch.as_tensor(weights[b]).T @ of_merged[w]
        found[b] = scale * of_merged[w] @ torch.as_tensor(weights[a]).T
    return found


def relative_error(found, expected):
    error = sum((torch.as_tensor(found[name]) - value).square().sum() for name, value in expected.items())
    return (error / sum(value.square().sum() for value in expected.values())).sqrt().item()
