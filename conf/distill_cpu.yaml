# The untrained SmolLM2-135M learns from the quickstart's trained one, with no reward. Run the quickstart first.
extends: quickstart
algorithm:
  name: distill
teacher:
  path: runs/quickstart/hf
run:
  dir: runs/distill_cpu
