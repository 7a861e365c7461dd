"""OpenAI's chat API in front of the policy, for outside agents and for `megarl serve`."""
