"""Tree attention's GPU kernels alone, against dense float64 attention on each path. All else builds on them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rayrl.device import GPU
from rayrl.learners.forward.attention import TreeAttention
from rayrl.learners.forward.packing import build_tree

HEADS, SIZE = 4, 64


def branching_tree():
    """Two prompts with a shared opening, and completions that part early or late and span many kernel tiles."""
    random, system = np.random.default_rng(0), [1, 2, 3]
    sequences = []
    for prompt_length in (5, 150):
        prompt, opening = (random.integers(10, 1000, length).tolist() for length in (prompt_length, 70))
        for shared, own in ((0, 2), (0, 300), (1, 17), (70, 129), (70, 2)):
            sequences.append([*system, *prompt, *opening[:shared], *random.integers(10, 1000, own)])
    return build_tree([SimpleNamespace(token_ids=np.array(sequence, np.int32)) for sequence in sequences])


def path_by_path(tree, query, key, value, window):
    output = torch.zeros_like(query)
    for path in map(torch.as_tensor, tree.paths):
        keys, values = (states[path].repeat_interleave(HEADS // states.shape[1], dim=1) for states in (key, value))
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        hidden = (distance < 0) | (distance >= (window or len(path)))
        scores = torch.einsum("qhd,khd->hqk", query[path], keys).masked_fill(hidden, -torch.inf) * SIZE**-0.5
        output = output.index_copy(0, path, torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
    return output


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("key_heads", [HEADS, 1])
@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [
        *((kernel, torch.bfloat16, 0.02) for kernel in ("by_branches", "by_paths", "by_blocks")),
        *((kernel, torch.float32, 1e-5) for kernel in ("by_paths", "by_blocks")),
    ],
)
def test_outputs_and_gradients(device, kernel, dtype, tolerance, key_heads, window):
    if kernel == "by_branches" and (device is not GPU or torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("FlashAttention needs a GPU of compute capability 8.0")
    tree, window = branching_tree(), None if kernel == "by_paths" else window
    torch.manual_seed(0)
    *states, upstream = (
        torch.randn(len(tree.token_ids), heads, SIZE).to(dtype) for heads in (HEADS, key_heads, key_heads, HEADS)
    )

    def with_gradients(attend, *where):
        inputs = [tensor.to(*where).requires_grad_() for tensor in states]
        output = attend(*inputs)
        return [tensor.cpu().double() for tensor in (output, *torch.autograd.grad(output, inputs, upstream.to(output)))]

    attend = getattr(TreeAttention(tree, torch.device(device.kind)), kernel)
    options = {"by_branches": [window], "by_paths": [], "by_blocks": [window, None]}[kernel]
    found = with_gradients(lambda *inputs: attend(*inputs, SIZE**-0.5, *options), device.kind)
    expected = with_gradients(lambda *inputs: path_by_path(tree, *inputs, window), torch.float64)
    for name, got, want in zip(("output", "query", "key", "value"), found, expected, strict=True):
        assert (got - want).norm() < tolerance * want.norm(), name
