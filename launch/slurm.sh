#!/usr/bin/env bash
# sbatch [--nodes N] launch/slurm.sh [--config NAME_OR_FILE] [--section.key VALUE ...]
# Starts Ray on the job's nodes and trains. Submit it from the checkout, on a file system that all nodes share,
# after `RAYRL_DEVICE=gpu launch/setup.sh`. Before the time is up, the run saves; submit it again to resume.
#SBATCH --job-name=rayrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@900
set -euo pipefail
export PATH="$PWD/.venv/bin:$PATH" RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1

# This job's own token, in a file that only its owner can read. The nodes share the checkout, but perhaps no HOME.
mkdir -p .ray-tokens
RAY_AUTH_TOKEN_PATH=$(mktemp "$PWD/.ray-tokens/job.XXXXXX")
export RAY_AUTH_TOKEN_PATH RAY_AUTH_MODE=token
trap 'rm -f "$RAY_AUTH_TOKEN_PATH"' EXIT
python -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${RAY_PORT:-6379}
start_ray() {
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" ray start --block "${@:2}" &
}

start_ray "${nodes[0]}" --head --port="$port"
export RAY_ADDRESS="${nodes[0]}:$port"
for _ in {1..60}; do
  if ray health-check --address="$RAY_ADDRESS" >/dev/null 2>&1; then break; fi
  sleep 2
done
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$RAY_ADDRESS"
done

# The run divides the GPUs that it finds when it starts, so every node must have joined.
timeout 600 python - "${#nodes[@]}" <<'PYTHON'
import sys
import time

import ray

ray.init()
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(2)
PYTHON

python -m rayrl train "$@" &
controller=$!
trap 'kill -TERM "$controller"; wait "$controller"; exit' TERM
wait "$controller"
