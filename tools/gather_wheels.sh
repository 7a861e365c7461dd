#!/usr/bin/env bash
# Fills .wheels with what tools/check_gpu.py needs beyond Python 3.12, torch, transformers, Triton and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export UV_SYSTEM_CERTS="${UV_SYSTEM_CERTS:-1}"
{ read -r uv && read -r python; } < <(tools/install.sh --tools)
mapfile -t pins < <(grep -E '^(backports-zstd|einops|fla-core|megatron-core|omegaconf|xopen)==' requirements.txt)

rm -rf .wheels
# The wheels are for the GPU machine, which is x86-64. Their dependencies come with torch and transformers.
"$uv" tool run --quiet --python "$python" pip download --quiet --no-deps --only-binary=:all: \
  --python-version 3.12 --implementation cp \
  --platform manylinux_2_28_x86_64 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64 \
  --dest .wheels "${pins[@]}"
du -sh .wheels
