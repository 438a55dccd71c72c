#!/usr/bin/env bash
# launch/test.sh [PYTEST_ARGUMENT ...]
# Installs what is missing and runs every check.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

launch/setup.sh dev benchmarks # the second brings TRL, whose losses some tests compare with ours
# The tests of object storage start MinIO's server, and are skipped without it.
if ! command -v minio >/dev/null && [[ ! -x .venv/minio/bin/minio ]] && command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$PWD/.venv/minio" --channel conda-forge minio-server
fi
export PATH="$PWD/.venv/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of processes
ruff check
ruff format --check
mypy rayrl actors learners
# Much of the time goes on imports, which use one core.
exec pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder "$@"
