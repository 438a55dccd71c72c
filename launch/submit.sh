#!/usr/bin/env bash
# launch/submit.sh [--config NAME_OR_FILE] [--section.key VALUE ...]
# Runs `rayrl train` as a job on a Ray cluster and follows its log. The current folder is uploaded with it.
#   RAY_ADDRESS          the cluster's dashboard, as http://HOST:8265. Default: the cluster on this machine.
#   RAY_AUTH_TOKEN_PATH  a file that holds the cluster's token. Default: ~/.ray/auth_token.
#   RAYRL_VENV           the nodes' virtual environment, which goes first on the job's PATH. Default: this checkout's.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# A job inherits the PATH of `ray start`, which need not lead to Ray's own Python. Each node expands ${PATH}.
runtime_env() {
  local venv=${RAYRL_VENV:-$root/.venv}
  cat "$root/launch/runtime_env.yaml"
  echo "  PATH: '${venv//\'/\'\'}/bin:\${PATH}'"
}

export PATH="$PATH:$root/.venv/bin"
exec ray job submit --working-dir . --runtime-env <(runtime_env) -- python3 -m rayrl train "$@"
