"""Chat templates with tools, a scripted policy, and a random model that calls tools."""

import asyncio
import json

import numpy as np

from megarl import load_config
from megarl.core.records import Problem, Row, Sampling, Task
from megarl.envs.registry import environment_class
from megarl.rewards.scorer import make_scorer
from tests.support.tiny import make_tokenizer, write_tiny_model

WITH_TOOLS = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content }}<|end|>\n{% endfor %}<|start|>assistant\n{{ '' }}"
)
DROPS_REASONING = WITH_TOOLS.replace("m.content", "m.content.split('</think>')[-1]")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def tokenizer_with(template):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def qwen3_tokenizer(sample_data):
    """Give the byte-level tokenizer Qwen3's chat template and added tokens."""
    published = json.loads((sample_data / "models/Qwen3-4B-Instruct-2507/tokenizer_config.json").read_text())
    tokenizer = tokenizer_with(published["chat_template"])
    for token in published["added_tokens_decoder"].values():
        tokenizer.add_tokens([token["content"]], special_tokens=token["special"])
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def write_calling_model(folder):
    """Write a model in whose vocabulary a whole tool call is one token, so that random sampling makes calls."""
    tokenizer = tokenizer_with(WITH_TOOLS)
    calls = [call("search", query=f"q{n}") for n in range(30)] + [call("search", query="nothing"), call("nope")]
    calls += [call("visit", url=f"https://site.test/{n}", goal="g") for n in [*range(20), "dead"]]
    tokenizer.add_tokens(calls + [f"<answer>{n}</answer>" for n in range(10)])
    write_tiny_model(folder, "qwen3", vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    return folder


class Scripted:
    """A scripted engine that gives every episode the same replies in turn, as text or as token ids."""

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.turns = tokenizer, replies, {}

    async def prefill(self, prompt_ids):
        pass

    async def generate(self, prompt_ids, sampling, seed):
        turn = self.turns[asyncio.current_task()] = self.turns.get(asyncio.current_task(), -1) + 1
        reply = self.replies[min(turn, len(self.replies) - 1)]
        ids = self.tokenizer.encode(reply) if isinstance(reply, str) else list(reply)
        ids += [] if self.tokenizer.decode(ids).endswith(sampling.stop_strings) else [self.tokenizer.eos_token_id]
        kept = ids[: sampling.max_new_tokens]
        return Row(prompt_ids, np.array(kept, np.int32), np.zeros(len(kept), np.float32), len(kept) < len(ids))


def play(folder, settings, replies, tokenizer=None, samples=1, check=False, answer="Paris"):
    """Return the episodes of one problem, played by the real environment and scored by the real reward."""
    (folder / "empty.yaml").touch()
    fixed = {"model.path": "m", "data.train": "d", "run.dir": folder / "run", "rollout.environment": "agent"}
    settings = fixed | {"reward.name": "judge"} | settings
    config = load_config(folder / "empty.yaml", [f"{key}={value}" for key, value in settings.items()])
    tokenizer = tokenizer or tokenizer_with(WITH_TOOLS)

    async def run():
        scorer = make_scorer(config.reward)
        environment = environment_class(config.rollout.environment)(config, tokenizer, scorer, 10**6)
        try:
            if check:
                await scorer.check()
                await environment.check()
            sampling = Sampling(config.rollout.max_new_tokens, stop_ids=(tokenizer.eos_token_id,))
            task = Task(Problem("Capital of France?", answer, "s"), np.zeros(1), 0, samples, sampling, 0)
            return (await environment.run(task, Scripted(tokenizer, replies)))[0].episodes
        finally:
            await environment.close()
            await scorer.close()

    return asyncio.run(run())


def observations(episode):
    return [message["content"] for message in episode.transcript if message["role"] == "tool"]
