# SmolLM2-135M answers the quickstart's sums as an outside agent. Run it from the repository's root.
extends: quickstart
data:
  eval: null
  chat: true
  # A model this small makes no valid call without examples.
  template: |-
    12 + 9 is <tool_call>{"name": "add", "arguments": {"a": 12, "b": 9}}</tool_call>
    3 + 14 is <tool_call>{"name": "add", "arguments": {"a": 3, "b": 14}}</tool_call>
    Write the same line for {prompt}.
rollout:
  environment: external
  prompts: 2
  samples: 4
  max_new_tokens: 48
  temperature: 0.6
agent:
  function: examples/openai_agent.py:solve
  crash_reward: -1
reward:
  name: f1
run:
  dir: runs/openai-agent
  steps: 1
