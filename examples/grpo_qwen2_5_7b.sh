#!/usr/bin/env bash
# GRPO on Qwen2.5-7B under torchrun. Arguments override the config, and the same command again resumes.
#   DATA_DIR=~/gsm8k examples/grpo_qwen2_5_7b.sh optim.lr=2e-6
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
[ ! -d "$root/.venv" ] || PATH="$root/.venv/bin:$PATH"

# The ranks take the first GPUs, and each of rollout.servers takes one of the rest.
torchrun --nproc-per-node "${TRAINER_RANKS:-4}" --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" \
  --signals-to-handle SIGTERM,SIGINT,SIGUSR1 -m megarl train "$root/conf/grpo_qwen2_5_7b.yaml" "$@" &
launcher=$!

# torchrun has an exit status of its own after a signal, so this script gives the one that asks for a requeue.
trap 'kill -TERM "$launcher"; wait "$launcher" || exit 75' TERM USR1
trap 'kill -INT "$launcher"; wait "$launcher"' INT
wait "$launcher"
