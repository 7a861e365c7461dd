# RISE on the quickstart's sums, with GRPO, since a new critic needs many more steps. Zero-RL: rise.critique=false
# It does not learn to verify. Its successor, rise_checks_cpu, does.
extends: quickstart.yaml
algorithm: {name: rise, advantage: group}
rise:
  critiques: 8
  chat: false
  # A model this small gives a rating only after examples of one.
  template: |-
    3 + 4 = \boxed{7} | Rating: \boxed{1}
    6 + 5 = \boxed{13} | Rating: \boxed{-0.5}
    {question} = {solution} | Rating:
rollout: {max_new_tokens: 7}  # Enough for a boxed sum and a newline, or for the longest rating.
eval: {samples: 1, every: 4}
run: {dir: runs/rise_cpu}
