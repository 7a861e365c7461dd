# SmolLM2-135M answers the quickstart's sums with a tool. Run it from the repository's root.
extends: quickstart
data:
  eval: null
  chat: true
  template: "{prompt}"
  system: Call a tool, then put its result in \boxed{}.
rollout:
  environment: agent
  prompts: 2
  samples: 4
  max_new_tokens: 40
  temperature: 0.6
agent:
  tools: [examples/tool_plugin.py:add]
  max_turns: 2
  # A model this small makes no valid call without examples.
  examples:
    - {role: user, content: "12 + 9"}
    - {role: assistant, content: '<tool_call>{"name": "add", "arguments": {"a": 12, "b": 9}}</tool_call>'}
    - {role: tool, content: "21"}
    - {role: assistant, content: '\boxed{21}'}
    - {role: user, content: "3 + 14"}
    - {role: assistant, content: '<tool_call>{"name": "add", "arguments": {"a": 3, "b": 14}}</tool_call>'}
    - {role: tool, content: "17"}
    - {role: assistant, content: '\boxed{17}'}
run:
  dir: runs/tool
  steps: 1
