#!/usr/bin/env bash
# GRPO on Qwen2.5-7B under torchrun. Arguments override the config.
#   DATA_DIR=~/gsm8k examples/grpo_qwen2_5_7b.sh optim.lr=2e-6
exec "$(dirname "$0")/torchrun.sh" grpo_qwen2_5_7b "$@"
