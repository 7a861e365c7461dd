#!/usr/bin/env bash
# Train at TP 2 x PP 2, convert the checkpoint, have SGLang serve it, and compare with the trainer's log-probs.
#   examples/serve_checkpoint.sh MODEL [FOLDER] [key=value ...]
# MODEL needs an even number of heads, which SmolLM2 lacks. Everything runs on the CPU.
set -euo pipefail
model=$(realpath -e "${1:?Give a model, such as Qwen/Qwen2.5-0.5B-Instruct}" 2>/dev/null || echo "$1")
out=$(realpath -m "${2:-runs/serve-checkpoint}")
cd "$(dirname "$0")/.."
[ ! -d .venv ] || PATH="$PWD/.venv/bin:$PATH"

train=(megarl train conf/quickstart.yaml data.eval=null rollout.prompts=2 run.steps=1 "${@:3}")
split=(parallel.tp=2 parallel.pp=2 algorithm.entropy_coef=0.01)  # The bonus gives every row a gradient.
look_only=(optim.lr=0 checkpoint.final=false)
checkpoint=$out/trained/checkpoints/step-000001

"${train[@]}" "${split[@]}" model.path="$model" run.dir="$out/trained"
megarl convert "$checkpoint" "$out/converted" --to hf

# SGLang loads the converted folder, and its samples are saved with their log-probs.
"${train[@]}" "${look_only[@]}" model.path="$out/converted" run.dir="$out/served" \
  rollout.engine=sglang run.save_rollouts=true

# The trainer scores those samples from the checkpoint itself, on the layout that wrote it.
"${train[@]}" "${look_only[@]}" "${split[@]}" model.path="$checkpoint" run.dir="$out/scored" \
  rollout.replay="$out/served/rollouts"
grep -o '"rollout/logprob_gap": [^,]*' "$out/scored/metrics.jsonl"
