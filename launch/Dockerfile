# From the checkout: docker build -f launch/Dockerfile -t rayrl:0.1.0 .
ARG VLLM_VERSION=0.32.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# wget is for KubeRay's health probes, and procps for the preStop hooks in rayjob.yaml.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends procps wget && rm -rf /var/lib/apt/lists/*
# KubeRay's submitter calls `python` until the dashboard answers, and waits forever if there is none.
RUN command -v python || ln -s python3 "$(dirname "$(command -v python3)")/python"

WORKDIR /opt/rayrl
COPY pyproject.toml setup.py README.md LICENSE ./
COPY rayrl rayrl
COPY actors actors
COPY learners learners
COPY configs configs
COPY launch/constraints.txt ./
# The tested versions go with the tested vLLM. Any other keeps the torch and transformers that came with it.
ARG VLLM_VERSION
# hadolint ignore=DL3013
RUN if grep -qxF "vllm==${VLLM_VERSION}" constraints.txt; then set -- --constraint constraints.txt; else set --; fi \
    && DS_BUILD_OPS=0 python3 -m pip install --no-cache-dir "$@" ".[s3,wandb]"

WORKDIR /runs
# The base image starts vLLM's server.
ENTRYPOINT []
CMD ["rayrl", "--help"]
