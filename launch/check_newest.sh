#!/usr/bin/env bash
# launch/check_newest.sh [PYTEST_ARGUMENT ...]
# Tests rayrl on the newest vLLM and on the torch, transformers and other libraries that pip gives beside it.
# It needs no GPU, but installs the GPU builds: about 12 GB, in .venv-newest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

"${PYTHON:-python3}" -m venv --clear .venv-newest
export PATH="$PWD/.venv-newest/bin:$PATH" DS_BUILD_OPS=0 DS_ACCELERATOR=cpu CUDA_VISIBLE_DEVICES=
unset PYTHONDONTWRITEBYTECODE
pip install --quiet --no-compile --no-deps vllm # by itself, or pip might settle for an older one
pip install --quiet --no-compile "$(pip freeze | grep '^vllm==')" trl --editable '.[dev]'
pip list | grep -E '^(accelerate|bitsandbytes|datasets|deepspeed|openai|peft|ray|torch|transformers|trl|vllm) '

# That vLLM cannot run here, so the transformers engine generates, and vLLM's interface is checked without running it.
tests=tests/integration
exec pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder "$@" tests/unit \
  $tests/test_{vllm_interface,vllm_config,gradients,backends,data_sources,templates,reward_models,reward_services}.py \
  $tests/warm/test_{engines,examples}.py -k "not [vllm]"
