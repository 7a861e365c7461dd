"""GRPO on plain transformers and torch.optim.AdamW, one row at a time. Shares no arithmetic with megarl."""

import copy
import statistics
from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megarl.models.folder import open_model
from megarl.models.weight_table import weight_table
from megarl.models.weights import to_hf


def load_hf(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def read_tensors(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def score(model, prompt, output, temperature=1.0):
    """Log-probs and entropies of the output tokens."""
    logits = model(torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1]
    logprobs = (logits / temperature).log_softmax(-1)
    return logprobs[range(len(output)), list(output)], -(logprobs.exp() * logprobs).sum(-1)


@dataclass
class Trained:
    weights: dict
    moments: dict  # Adam's first: a weighted sum of every clipped gradient.
    losses: list
    norms: list
    clipped: int


def train(config, steps, rates=None):
    algorithm, optim, temperature = config.algorithm, config.optim, config.rollout.temperature
    model = load_hf(config.model.path)
    reference = copy.deepcopy(model).requires_grad_(False)
    adam = torch.optim.AdamW(model.parameters(), optim.lr, (optim.beta1, optim.beta2), optim.eps, optim.weight_decay)
    losses, norms, clipped = [], [], 0
    for step, rows in enumerate(steps):
        adam.param_groups[0]["lr"] = rates[step] if rates else optim.lr
        with torch.no_grad():
            old = [score(model, row["prompt_ids"], row["output_ids"], temperature)[0] for row in rows]
        if algorithm.old_logprobs == "sampler":
            old = [torch.tensor(row["logprobs"]) for row in rows]
        advantages, size = _advantages(rows), config.train.minibatch_rows or len(rows)
        step_losses, step_norms = [], []
        for start in range(0, len(rows), size):
            batch = range(start, min(start + size, len(rows)))
            total = sum(parameter.sum() * 0 for parameter in model.parameters())
            for n in (n for n in batch if rows[n]["output_ids"]):
                ids, advantage = (rows[n]["prompt_ids"], rows[n]["output_ids"], temperature), advantages[n]
                logprobs, entropy = score(model, *ids)
                ratio = (logprobs - old[n]).exp()
                bounded = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
                clipped += int((advantage * bounded < advantage * ratio).sum())
                loss = -torch.min(advantage * ratio, advantage * bounded)
                if algorithm.dual_clip and advantage < 0:
                    loss = loss.clamp(max=-advantage * algorithm.dual_clip)
                loss = loss - algorithm.entropy_coef * entropy
                if algorithm.kl_coef:
                    x = logprobs - score(reference, *ids)[0]
                    loss = loss + algorithm.kl_coef * ((-x).exp() + x - 1)
                divisor = {
                    "token-mean": sum(len(rows[m]["output_ids"]) for m in batch),
                    "seq-mean-token-mean": len(batch) * len(loss),
                    "seq-mean-token-sum": len(batch),
                    "seq-mean-token-sum-norm": len(batch) * (algorithm.horizon or config.rollout.max_new_tokens),
                }[algorithm.aggregation]
                total = total + loss.sum() / divisor
            adam.zero_grad()
            total.backward()
            step_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip_grad).item())
            step_losses.append(total.item())
            adam.step()
        losses.append(statistics.mean(step_losses))
        norms.append(statistics.mean(step_norms))
    named = dict(model.named_parameters())
    moments = {name: adam.state[parameter]["exp_avg"] for name, parameter in named.items()}
    return Trained(_per_expert(named), _per_expert(moments), losses, norms, clipped)


def saved_moments(checkpoint):
    """Adam's first moments in a checkpoint, read with torch's own loader, under Hugging Face names."""
    prefix = "optimizer.state.exp_avg."
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    state = {key: torch.empty(entry.size) for key, entry in entries.items() if key.startswith(prefix)}
    dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
    table = weight_table(open_model(checkpoint, "test").architecture)
    return dict(named for w in table for named in to_hf(w, state[prefix + w.key][w.stack_index][: w.shape[0]]))


def _advantages(rows):
    groups = {}
    for n, row in enumerate(rows):
        groups.setdefault(row["group"], {})[row.get("episode", f"row {n}")] = row["reward"]
    members = [list(groups[row["group"]].values()) for row in rows]
    return [
        (row["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) if len(rewards) > 1 else 0.0
        for row, rewards in zip(rows, members, strict=True)
    ]


def _per_expert(tensors):
    result = {}
    for name, tensor in tensors.items():
        layer, is_stacked, kind = name.partition(".experts.")
        if not is_stacked:
            result[name] = tensor.detach()
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(tensor.detach()):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                result[f"{layer}.experts.{expert}.{part}.weight"] = rows
    return result
