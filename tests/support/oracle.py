"""The oracle trains on plain transformers and torch.optim.AdamW, a row at a time, and shares no formula with megarl."""

import copy
import importlib.util
import statistics
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import peft
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.checkpoint.model_folder import open_model
from megarl.checkpoint.weights import new_value_head, to_hf
from megarl.core.seeds import derive_seed
from megarl.models.lora import adapter_table
from megarl.models.low_rank import initial_a
from megarl.models.weight_table import weight_table
from megarl.planning.lora import plan_lora
from tests.support import formulas


def _import_without_fla():
    """Where fla is installed, transformers would give its GPU kernel the oracle's CPU tensors."""
    if importlib.util.find_spec("fla") and "fla" not in sys.modules:
        sys.modules["fla"] = None
        for family in ("qwen3_5", "qwen3_5_moe"):
            importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        del sys.modules["fla"]


_import_without_fla()


def load_hf(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def read_tensors(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def text_weights(folder):
    """Return the text model's tensors under transformers' own names, with one for each expert."""
    layers = AutoConfig.from_pretrained(folder).get_text_config().num_hidden_layers
    untrained = ("model.visual.", "mtp.", f"model.layers.{layers}.")
    tensors = {
        n.replace(".language_model.", "."): t for n, t in read_tensors(folder).items() if not n.startswith(untrained)
    }
    return per_expert(tensors)


def routers(model):
    return [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]


@contextmanager
def forced_routes(model, routes, differing=None):
    """Make the routers choose `routes`, [tokens, layers, experts]. `differing` gets where they would not have."""

    def force(chosen, router, _, output):
        logits, _, own = output
        if differing is not None:
            differing.extend(set(a) != set(b) for a, b in zip(own.tolist(), chosen.tolist(), strict=False))
        chosen = torch.cat([chosen, own[len(chosen) :]])  # The last token has no route, and predicts nothing.
        is_sigmoid = hasattr(router, "e_score_correction_bias")
        weights = (logits.sigmoid() if is_sigmoid else logits.softmax(-1)).gather(1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights * getattr(router, "routed_scaling_factor", 1), chosen

    by_layer = torch.tensor(routes).long().unbind(1) if routes else []
    hooks = [
        router.register_forward_hook(partial(force, c)) for router, c in zip(routers(model), by_layer, strict=False)
    ]
    yield
    for hook in hooks:
        hook.remove()


def score(model, prompt, output, temperature=1.0, kept=None):
    """Return the log-probs and entropies of the output tokens. `kept` lists the ids that each is normalized over."""
    logits = model(torch.tensor([[*prompt, *output]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    if kept:
        is_kept = torch.stack([torch.isin(torch.arange(logits.shape[1]), torch.tensor(ids)) for ids in kept])
        logits = logits.masked_fill(~is_kept, -1e4)
    logprobs = (logits / temperature).log_softmax(-1)
    return logprobs[range(len(output)), list(output)], -(logprobs.exp() * logprobs).sum(-1)


@dataclass
class Trained:
    weights: dict
    moments: dict  # Adam's first moments, a weighted sum of every clipped gradient.
    losses: list
    norms: list
    clipped: int
    critic_norms: list
    adapters: dict | None = None  # As PEFT saves them.


def with_peft(model, config, learner):
    """Give the model PEFT's adapters, in place. Only the choice of modules and the initial A come from megarl."""
    architecture = open_model(config.model.path, "test").architecture
    lora = plan_lora(config, architecture)
    on_experts = [name for name in lora.modules if name.startswith("mlp.experts.")]
    modules = [name for name in lora.modules if name not in on_experts]
    settings = peft.LoraConfig(
        r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=modules, target_parameters=on_experts or None
    )
    adapted, seed = peft.get_peft_model(model, settings), derive_seed(config.run.seed, "adapters", learner)
    initial = {}
    for adapter in (adapter for own in adapter_table(architecture, lora).values() for adapter in own):
        initial.setdefault(f"layers.{adapter.a.layer}.{adapter.module}", []).append(initial_a(adapter.a, seed))
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            name = ".".join(filter(None, [name.replace(".base_layer", ""), getattr(module, "parameter_name", "")]))
            module.lora_A["default"].weight.data.copy_(torch.cat(initial.pop(name.removeprefix("model."))))
    assert not initial
    return adapted


def train(config, steps, rates=None, patch_model=None):
    algorithm, optim, temperature = config.algorithm, config.optim, config.rollout.temperature
    model = load_hf(config.model.path)
    if patch_model:
        patch_model(model)
    reference = load_hf(config.reference.path) if config.reference.path else copy.deepcopy(model)
    teacher = config.teacher.path and load_hf(config.teacher.path)
    adapted = with_peft(model, config, "policy") if config.lora.rank else None
    adam, critic = _adam(model, optim, optim.lr), _Critic(config) if algorithm.advantage == "gae" else None
    losses, norms, clipped = [], [], 0

    def scores(model, rows):
        results = []
        for row in rows:
            is_forced = config.train.routing_replay is True and model not in (reference, teacher)
            kept = row["kept"] if config.train.sampling_mask else None
            with forced_routes(model, row["routes"]) if is_forced else nullcontext():
                results.append(score(model, row["prompt_ids"], row["output_ids"], temperature, kept))
        return results

    for step, rows in enumerate(steps):
        adam.param_groups[0]["lr"] = rates[step] if rates else optim.lr
        if critic and rates:
            critic.adam.param_groups[0]["lr"] = config.critic.lr * rates[step] / optim.lr
        with torch.no_grad():
            old, frozen = ([logprobs for logprobs, _ in scores(m, rows)] for m in (model, reference))
        if algorithm.old_logprobs == "sampler":
            old = [torch.tensor(row["logprobs"]) for row in rows]
        advantages = critic.train(rows, old, frozen) if critic else _advantages(rows, algorithm)
        if teacher:
            with torch.no_grad():
                triples = zip(advantages, scores(teacher, rows), old, strict=True)
                advantages = [own + config.teacher.coef * (taught - before) for own, (taught, _), before in triples]
        if config.correction != "none":  # A weight is never negative, so it can as well scale the advantage.
            advantages = [
                a * _weight(config, o - torch.tensor(r["logprobs"]))
                for a, o, r in zip(advantages, old, rows, strict=True)
            ]
        size, step_losses, step_norms = config.train.minibatch_rows or len(rows), [], []
        for pass_number in [*range(2 if algorithm.objective == "ar_lopti" else 1)] * config.train.passes:
            for part in (slice(start, start + size) for start in range(0, len(rows), size)):
                columns = scores(model, rows[part]), old[part], frozen[part], advantages[part]
                loss, count = formulas.minibatch_loss(config, pass_number, *columns)
                step_norms.append(_step(model, adam, loss, optim))
                step_losses.append(float(loss.detach()))
                clipped += count
        losses.append(statistics.mean(step_losses))
        norms.append(statistics.mean(step_norms))
    norms_of_critic = critic.norms if critic else []
    if adapted:
        factors = {name: tensor.clone() for name, tensor in peft.get_peft_model_state_dict(adapted).items()}
        merged = per_expert(dict(adapted.merge_and_unload().state_dict()))
        return Trained(merged, {}, losses, norms, clipped, norms_of_critic, factors)
    named = dict(model.named_parameters())
    moments = {name: adam.state[parameter]["exp_avg"] for name, parameter in named.items()}
    named |= {name: buffer for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias")}
    return Trained(per_expert(named), per_expert(moments), losses, norms, clipped, norms_of_critic)


def _weight(config, log_ratios):
    cap = config.algorithm.correction_cap
    ratio = (log_ratios.sum() if "sequence" in config.correction else log_ratios).exp()
    return ratio.clamp(max=cap) if "truncate" in config.correction else ratio * ((1 / cap <= ratio) & (ratio <= cap))


def _adam(model, optim, lr):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr, (optim.beta1, optim.beta2), optim.eps, optim.weight_decay)


def _step(model, adam, loss, optim):
    adam.zero_grad()
    (loss + sum(parameter.sum() * 0 for parameter in model.parameters())).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip_grad).item()
    adam.step()
    return norm


class _Critic:
    def __init__(self, config):
        self.config, self.norms, self.model = config, [], load_hf(config.model.path).model
        if config.lora.rank:
            with_peft(self.model, config, "critic")
        head = new_value_head(self.model.config.hidden_size, derive_seed(config.run.seed, "value head"))
        self.model.value_head = torch.nn.Parameter(head[0])
        self.adam = _adam(self.model, config.optim, config.critic.lr)

    def values(self, row):
        hidden = self.model(torch.tensor([row["prompt_ids"] + row["output_ids"]]), use_cache=False).last_hidden_state
        return hidden[0, len(row["prompt_ids"]) - 1 : -1] @ self.model.value_head

    def train(self, rows, old, frozen):
        """Return the whitened advantages, which come from the values before these updates."""
        config, algorithm = self.config, self.config.algorithm
        before, raw = [self.values(row).detach() for row in rows], []
        for row, values, penalties in zip(rows, before, map(torch.sub, old, frozen), strict=True):
            raw.append(torch.zeros(len(values)))
            following, running, reward = 0, 0, row["reward"]
            for t in reversed(range(len(values))):
                error = reward - algorithm.kl_reward * penalties[t] + algorithm.gamma * following - values[t]
                raw[-1][t] = running = error + algorithm.gamma * algorithm.lam * running
                following, reward = values[t], 0
        size, norms = config.critic.minibatch_rows or config.train.minibatch_rows or len(rows), []
        for part in [slice(start, start + size) for start in range(0, len(rows), size)] * config.train.passes:
            values, start = torch.cat([self.values(row) for row in rows[part]]), torch.cat(before[part])
            returns, bounded = (
                torch.cat(raw[part]) + start,
                start + (values - start).clamp(-config.critic.clip, config.critic.clip),
            )
            loss = config.critic.loss_scale * torch.max((values - returns) ** 2, (bounded - returns) ** 2).mean()
            norms.append(_step(self.model, self.adam, loss, config.optim))
        self.norms.append(statistics.mean(norms))
        every = torch.cat(raw)
        return [(advantages - every.mean()) / (every.var() + 1e-8).sqrt() for advantages in raw]


def saved_moments(checkpoint, kind="exp_avg"):
    """Read Adam's first moments or the master weights with torch's own loader, under Hugging Face names."""
    prefix = f"optimizer.state.{kind}."
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    state = {key: torch.empty(entry.size) for key, entry in entries.items() if key.startswith(prefix)}
    dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
    table = [weight for weight in weight_table(open_model(checkpoint, "test").architecture) if not weight.is_frozen]
    return dict(named for w in table for named in to_hf(w, state[prefix + w.key][w.stack_index][: w.shape[0]]))


def _advantages(rows, algorithm):
    groups, std = {}, statistics.stdev if algorithm.std == "sample" else statistics.pstdev
    for n, row in enumerate(rows):
        groups.setdefault(row["group"], {})[row.get("episode", f"row {n}")] = row.get("reward")
    members = [list(groups[row["group"]].values()) for row in rows]
    if algorithm.advantage == "none":
        return [0.0] * len(rows)
    if algorithm.advantage == "rloo":
        pairs = zip((row["reward"] for row in rows), members, strict=True)
        return [own - (sum(every) - own) / (len(every) - 1) if len(every) > 1 else 0.0 for own, every in pairs]
    return [
        (row["reward"] - statistics.mean(rewards)) / (std(rewards) + algorithm.std_epsilon) if len(rewards) > 1 else 0.0
        for row, rewards in zip(rows, members, strict=True)
    ]


def per_expert(tensors):
    result = {}
    for name, tensor in tensors.items():
        layer, is_stacked, kind = name.partition(".experts.")
        if not is_stacked or tensor.ndim < 3:
            result[name] = tensor.detach()
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(tensor.detach()):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                result[f"{layer}.experts.{expert}.{part}.weight"] = rows
    return result
