"""Every setting, with its type, default, bounds and meaning. docs/configuration.md is made from this."""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from megarl.config.methods import ADVANTAGES, METHODS, OBJECTIVES, Needs

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[tuple(METHODS)]

Auto = Literal["auto"]
Aggregation = Literal["seq-mean-token-mean", "token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
KlEstimator = Literal["low_var_kl", "kl", "abs", "mse", "k1", "k2", "k3"]
Deviation = Literal["sample", "population", "none"]
Correction = Literal["none", "token_truncate", "sequence_truncate", "token_mask", "sequence_mask"]
OptimizerFormat = Literal["reshardable", "fixed_layout"]

RESEARCH_TOOLS = ("search", "visit")
# Settings that take one of these names, or the user's code as `file.py:name` or `package.module:name`.
PLUGIN_SETTINGS = {
    "algorithm.objective": tuple(OBJECTIVES),
    "algorithm.advantage": tuple(ADVANTAGES),
    "rollout.environment": ("single_turn", "rise", "agent"),
    "agent.tools": RESEARCH_TOOLS,
}


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def setting(default: Any, doc: str, **bounds: float) -> Any:
    """A field. The bounds, for numbers, are `at_least`, `above`, `at_most` and `below`."""
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"doc": doc, "bounds": bounds})


@dataclass
class ModelConfig:
    path: str = setting("", "Required. A Hugging Face name or folder, a converted folder or a checkpoint.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Of the weights and the arithmetic. `auto`: float32 on a CPU, bfloat16 on a GPU."
    )
    layers: Literal["auto", "te", "local"] = setting(
        "auto", "Transformer Engine's layers, or Megatron's own. `auto`: `te` on a GPU where it is installed."
    )
    attention: Literal["auto", "varlen", "fa4", "fa2", "sdpa"] = setting(
        "auto",
        "`varlen`: FlashAttention-4 (`fa4`) from Hopper on if its start-up check passes, and else FlashAttention-2 "
        "(`fa2`). `auto`: `varlen` in bfloat16 on a GPU that has it, and otherwise masked SDPA.",
    )


@dataclass
class Fp8Config:
    recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = setting(
        None, "Train the layers' matrix products in FP8, with this scaling."
    )
    format: Literal["auto", "e4m3", "hybrid"] = setting(
        "auto", "`hybrid` keeps gradients in E5M2. `auto`: `hybrid` for `delayed`, and otherwise `e4m3`."
    )
    first_layers_bf16: int = setting(0, "So many first layers train in bfloat16. Not with `delayed`.", at_least=0)
    last_layers_bf16: int = setting(0, "And so many last ones.", at_least=0)
    rollout: bool = setting(False, "Sample from weights that are quantised in blocks as they are pushed.")
    rollout_skip: list[str] | None = setting(
        None, "Modules that the servers keep in bfloat16, such as `model.layers.0` or `self_attn`."
    )


@dataclass
class DataConfig:
    train: str | list[str] | None = setting(
        None, "Files, folders, globs or `hf://NAME`. Required without `rollout.replay`."
    )
    eval: str | list[str] | None = setting(None, "Held-out files, folders or globs. Without them nothing is evaluated.")
    prompt_key: str | None = setting(None, "The prompt's field, dotted if nested. Default: found by name.")
    answer_key: str | None = setting(None, "The answer's field, dotted if nested. Default: found by name.")
    template: str = setting(
        "{prompt}", "Text around the prompt, or around a chat's last user message. It can name any field of a row."
    )
    add_bos: bool = setting(False, "Start each plain prompt with the tokenizer's beginning-of-sequence token.")
    chat: bool = setting(False, "Send a plain prompt through the chat template, as a user message.")
    system: str | None = setting(None, "A system message for chats that have none.")
    max_prompt_tokens: int | None = setting(
        None, "The longest prompt. Default: one token less than the model's context.", at_least=1
    )
    overlong: Literal["drop", "cut_left", "cut_right", "error"] = setting(
        "drop", "What happens to a longer prompt. `cut_left` removes its start."
    )
    qwen3_thinking: bool = setting(True, "`false` gives the chat template `enable_thinking=False`.")
    drop_last: bool = setting(False, "Leave out what remains of an epoch after its last full step.")
    shuffle: bool = setting(True, "Shuffle the training problems anew for each epoch.")


@dataclass
class AlgorithmConfig:
    name: MethodName = setting("grpo", "The method. It sets the defaults of other keys; see [Methods](methods.md).")
    objective: str = setting("clipped", f"The token loss: {_listed(tuple(OBJECTIVES))}, or a plug-in.")
    advantage: str = setting("group", "`group`, `gae`, which trains a critic, or a plug-in.")
    std: Deviation = setting("sample", "The group's deviation that divides its advantages.")
    std_epsilon: float = setting(1e-6, "Added to that deviation.", above=0)
    clip_low: float = setting(0.2, "The ratio is clipped below at 1 minus this.", at_least=0)
    clip_high: float = setting(0.2, "The ratio is clipped above at 1 plus this.", at_least=0)
    clip_schedule: Literal["constant", "linear_decay", "cosine_decay"] = setting(
        "constant", "Scales both over the run: from 1 to a half, or along a cosine to 0."
    )
    dual_clip: float | None = setting(None, "A cap on the ratio where the advantage is negative.", above=1)
    log_ratio_clamp: float | None = setting(20.0, "A bound on the log-ratio, against overflow.", above=0)
    aggregation: Aggregation = setting("seq-mean-token-mean", "How token losses become one number.")
    horizon: int | None = setting(
        None, "The divisor of `seq-mean-token-sum-norm`. Default: `rollout.max_new_tokens`.", at_least=1
    )
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.")
    kl_coef: float = setting(0.0, "The weight of the KL term. Above 0, a reference is loaded.", at_least=0)
    kl_estimator: KlEstimator = setting("low_var_kl", "`k1`, `k2` and `k3` are `kl`, `mse` and `low_var_kl`.")
    old_logprobs: Literal["trainer", "sampler"] = setting(
        "trainer", "Whose pre-update log-probs the ratio is taken against."
    )
    correction: Correction | Auto = setting(
        "auto", "Importance weights for stale or FP8 samples. `auto`: `token_truncate` for those, and else `none`."
    )
    correction_cap: float = setting(2.0, "The largest weight. Masking also drops those below its inverse.", above=1)
    acpo_alpha: float = setting(
        3.0, "ACPO: a bin's clip width is `acpo_base` plus this times its deviation.", at_least=0
    )
    acpo_base: float = setting(0.2, "ACPO: the width of a bin without spread.", at_least=0)
    acpo_min: float = setting(0.0, "ACPO: the least width.", at_least=0)
    acpo_max: float = setting(3.0, "ACPO: the greatest width.", at_least=0)
    acpo_bins: int = setting(5, "ACPO: bins of equal width in probability.", at_least=1)
    acpo_scope: int | Literal["minibatch"] = setting(8, "ACPO: consecutive rows that share statistics.", at_least=1)
    cispo_low: float = setting(1.0, "CISPO: the weight is at least 1 minus this.", at_least=0)
    cispo_high: float = setting(0.45, "CISPO: the weight is at most 1 plus this.", at_least=0)
    ar_alpha: float = setting(0.3, "AR-Lopti: advantages are scaled by this times the probability, plus `ar_tau`.")
    ar_tau: float = setting(0.7, "AR-Lopti: see `ar_alpha`.")
    ar_negative_weight: float = setting(1.0, "AR-Lopti: a further factor on negative advantages.", at_least=0)
    lopti_threshold: float = setting(
        0.5, "AR-Lopti: tokens less likely than this train first. If negative, they train last.", at_least=-1, at_most=1
    )
    entropy_ratio: float = setting(
        0.2, "`entropy_top`, `entropy_bottom`: a row's share that is kept.", above=0, at_most=1
    )
    gamma: float = setting(1.0, "GAE: the discount.", at_least=0, at_most=1)
    lam: float = setting(1.0, "GAE: lambda.", at_least=0, at_most=1)
    kl_reward: float = setting(0.0, "GAE: the weight of the KL penalty in each token's reward.", at_least=0)
    kwargs: dict[str, Any] = setting({}, "For plug-ins to read.")

    @property
    def has_critic(self) -> bool:
        """Whether the advantage estimator trains a critic."""
        return self.advantage in ADVANTAGES and ADVANTAGES[self.advantage].needs.critic

    @property
    def has_reference(self) -> bool:
        """Whether a KL term or a built-in needs a frozen reference policy."""
        entries = OBJECTIVES.get(self.objective), ADVANTAGES.get(self.advantage)
        return bool(self.kl_coef or self.kl_reward) or any(entry.needs.reference for entry in entries if entry)

    @property
    def compares_samples(self) -> bool:
        """Whether advantages compare the samples of a prompt, so that a single sample gets 0."""
        return self.advantage in ADVANTAGES and ADVANTAGES[self.advantage].compares_samples

    @property
    def may_pass_twice(self) -> bool:
        """Whether the objective may go through a rollout more than once. Any plug-in may."""
        return self.objective not in OBJECTIVES or OBJECTIVES[self.objective].passes > 1


@dataclass
class CriticConfig:
    lr: float = setting(9e-6, "The critic's peak learning rate. All else of `optim` applies to it too.", at_least=0)
    minibatch_rows: int | None = setting(None, "Rows in one of its steps. Default: as the policy's.", at_least=1)
    clip: float = setting(0.5, "How far a value may move from its old one before the loss is clipped.", above=0)
    loss_scale: float = setting(0.5, "Multiplies the squared error.", above=0)


@dataclass
class RiseConfig:
    critique: bool = setting(True, "Train on ratings. `false` is Zero-RL; evaluation still asks for them.")
    critiques: int = setting(8, "Solutions that are rated in a step, each `rollout.samples` times.", at_least=1)
    template: int | str = setting(
        0, "A built-in prompt's number, or your own with `{question}` and `{solution}`.", at_least=0, at_most=3
    )
    chat: bool = setting(True, "Send that prompt through the chat template.")
    ratings: list[list[float]] = setting(
        [[1.0, 1.0], [-0.5, -0.5], [0.0, -0.5], [-1.0, -1.0]], "Pairs of a solution's reward and its right rating."
    )
    reward_path: str | None = setting(None, "A reward file for ratings. Default: the solutions' reward.")
    reward_function: str = setting("ver_reward_func", "The function's name in that file.")
    reward_kwargs: dict[str, Any] = setting({}, "More keyword arguments for it.")
    min_characters: int = setting(0, "A shorter critique gets -1.", at_least=0)


@dataclass
class RolloutConfig:
    engine: Literal["auto", "sglang", "local"] = setting("auto", "`auto`: sglang on a GPU, local otherwise.")
    prompts: int = setting(8, "Prompts in a step.", at_least=1)
    samples: int = setting(8, "Responses to each prompt.", at_least=1)
    max_new_tokens: int = setting(512, "The longest response. The model's context also ends one.", at_least=1)
    ignore_eos: bool = setting(False, "Sample on past the end-of-sequence token.")
    end_of_turn: str | None = setting(
        "auto", "The token that ends a chat's reply. `auto`: the one that the chat template puts there."
    )
    stop: list[str] = setting([], "Strings that end a response. The token that completes one is part of the response.")
    stop_token_ids: list[int] = setting([], "More token ids that end a response.", at_least=0)
    temperature: float = setting(1.0, "Divides the logits, in the sampler and the trainer alike.", above=0)
    top_p: float = setting(1.0, "Nucleus sampling. Log-probs are taken before it.", above=0, at_most=1)
    top_k: int | None = setting(None, "Sample among this many tokens. Log-probs are taken before it.", at_least=1)
    deterministic: bool | Auto = setting("auto", "Seed each sample. `auto`: on for a CPU, off for a GPU.")
    max_staleness: int = setting(0, "Steps that generation may run ahead of training.", at_least=0)
    environment: str = setting("single_turn", "`single_turn`, `rise`, `agent`, or a plug-in.")
    shuffle_groups: bool = setting(False, "Train a step's groups in a seeded random order, not as they were made.")
    dynamic_rounds: int = setting(
        0,
        "DAPO's dynamic sampling: replace groups whose rewards are equal before shaping, up to this many times.",
        at_least=0,
    )
    replay: str | None = setting(None, "A folder of saved rollouts to train on, in place of generating.")
    servers: int | Auto = setting(
        "auto",
        "Engines. `auto`: one on each CPU node; on GPUs, all that fit, or half if they are not shared.",
        at_least=1,
    )
    tp: int = setting(1, "GPUs for each SGLang server, which splits the model over them.", at_least=1)
    push: Literal["auto", "broadcast", "shared_memory"] = setting(
        "auto", "How weights reach the servers. `auto`: `shared_memory` on shared GPUs, and otherwise `broadcast`."
    )
    concurrency: int | Auto = setting(
        "auto", "Samples under way on one server. `auto`: 128 on a CPU, 1024 on a GPU.", at_least=1
    )
    server_args: dict[str, Any] = setting({}, "More SGLang flags, such as `{mem_fraction_static: 0.8}`.")
    start_minutes: float = setting(20.0, "How long a server may take to start.", above=0)
    bucket_mb: float = setting(128.0, "Weights are pushed in buckets of this size, or of one tensor.", above=0)
    hang_minutes: float = setting(10.0, "A server that does not answer for this long is replaced.", above=0)
    max_restarts: int = setting(3, "How often servers may be replaced within one step.", at_least=0)

    @property
    def server_count(self) -> int:
        """A job's config has the number that `auto` came to."""
        return 1 if self.servers == "auto" else self.servers


@dataclass
class RewardConfig:
    name: Literal["math", "math_lenient", "rise", "choice", "exact_match", "f1", "judge"] = setting(
        "math", "The built-in reward, used without `reward.path`."
    )
    path: str | None = setting(None, "A Python file or module with the reward function.")
    function: str = setting("reward_func", "The function's name in that file.")
    kwargs: dict[str, Any] = setting({}, "More keyword arguments for it.")
    answer_form: Literal["auto", "boxed", "hashes", "answer_line"] = setting(
        "auto", "Where the answer stands: in a box, after `####` or on an `Answer:` line. `auto`: as the prompt asks."
    )
    reasoning_markers: list[str] | Literal["auto", "none"] = setting(
        "auto", "The opening and closing strings of reasoning, which holds no answer. `auto`: the chat template's."
    )
    choice_gold: Literal["auto", "index_from_0", "index_from_1", "text"] = setting(
        "auto", "What a gold answer of `choice` is, if not a letter. `auto`: an option's text, or its index from 0."
    )
    correct_at: float = setting(1.0, "A reward of at least this counts as a correct answer.")
    timeout_seconds: float = setting(10.0, "A worker that takes longer on one response is killed.", above=0)
    timeout_reward: float | None = setting(None, "Its reward. Default: a wrong answer's, -0.5 for `rise` and else 0.")
    special_tokens: bool = setting(False, "Keep special tokens in the text that is scored.")
    overlong_buffer: int | None = setting(
        None, "DAPO's overlong shaping: a penalty grows over this many last tokens of the limit.", at_least=1
    )
    overlong_penalty: float = setting(1.0, "That penalty at the limit.", at_least=0)
    workers: int = setting(2, "Reward processes for each server.", at_least=1)
    concurrency: int = setting(64, "Responses that an `async def` reward scores at once in each process.", at_least=1)
    truncated: Literal["keep", "zero"] = setting(
        "keep",
        "`zero`: in training, a cut-off response gets at most 0, and never more than a finished one of its group.",
    )
    judge_url: str | None = setting(None, "The judge's full chat-completions address. `JUDGE_URL` sets it too.")
    judge_model: str | None = setting(None, "Its model's name. `JUDGE_MODEL` sets it too.")
    judge_max_tokens: int = setting(512, "The judge's longest reply, with its reasoning.", at_least=1)
    judge_options: dict[str, Any] = setting({}, "More fields of each request to the judge. A null removes a field.")
    judge_seconds: float = setting(60.0, "The time limit of one request.", above=0)
    judge_attempts: int = setting(3, "Requests for one verdict before its episode fails.", at_least=1)
    judge_backoff_seconds: float = setting(1.0, "The first pause between them. It doubles each time.", at_least=0)
    judge_per_second: float = setting(50.0, "The most requests a second, from all servers together.", above=0)


@dataclass
class AgentConfig:
    tools: list[str] = setting(list(RESEARCH_TOOLS), "`search`, `visit`, and your own as `file.py:function`.")
    examples: list[dict[str, Any]] | None = setting(None, "Messages between the system prompt and the question.")
    tool_format: Literal["auto", "hermes", "llama_json", "qwen_xml", "glm"] = setting(
        "auto", "How the model writes a tool call. `auto`: as its chat template does."
    )
    max_turns: int = setting(8, "The policy's turns in an episode. The last one's call is not run.", at_least=1)
    max_observation_chars: int = setting(12000, "A longer result of a tool is cut.", at_least=1)
    max_context_tokens: int | None = setting(
        None, "An episode that reaches this length ends, and is scored. Default: the model's context.", at_least=2
    )
    concurrency: int = setting(256, "Episodes under way on one server.", at_least=1)
    tool_seconds: float = setting(120.0, "The time limit of a call to a tool of your own.", above=0)


@dataclass
class ToolsConfig:
    corpus: str | list[str] | None = setting(None, "Passage files, or an index's folder, in place of the web.")
    top_k: int = setting(10, "Hits for each query.", at_least=1)
    snippet_chars: int = setting(300, "The length of a hit's text, in a corpus.", at_least=1)
    max_page_chars: int = setting(90000, "A longer page is cut, before it is summarised.", at_least=1)
    provider: Literal["serper", "serpapi"] = setting("serper", "The search service. `SEARCH_PROVIDER` sets it too.")
    search_url: str | None = setting(None, "Another address for it. Default: the provider's.")
    reader_url: str = setting("https://r.jina.ai", "The reader service, which fetches pages.")
    summary_url: str | None = setting(None, "A summariser's chat-completions address. `SUMMARY_URL` sets it too.")
    summary_model: str | None = setting(None, "Its model's name. `SUMMARY_MODEL` sets it too.")
    summary_options: dict[str, Any] = setting({}, "More fields of each request to it. A null removes a field.")
    search_seconds: float = setting(30.0, "The time limit of one search request.", above=0)
    reader_seconds: float = setting(60.0, "That of one request for a page or a summary.", above=0)
    attempts: int = setting(3, "Requests for one result before its episode fails.", at_least=1)
    backoff_seconds: float = setting(0.5, "The first pause between them. It doubles each time.", at_least=0)
    per_second: float = setting(
        50.0, "The most requests a second to search or the summariser, from all servers.", above=0
    )
    reader_per_second: float | Auto = setting(
        "auto",
        "That to the reader. `auto`: `per_second`, but at Jina at most 500 a minute with a key and 20 without.",
        above=0,
    )
    max_reply_mb: float = setting(2.0, "No more of a reply is read.", above=0)
    cache: str | None = setting(None, "The folder of replies that were paid for. Default: `tool-cache` in the run's.")


@dataclass
class TrainConfig:
    minibatch_rows: int | None = setting(
        None, "Consecutive rows in one optimizer step. Default: the whole rollout.", at_least=1
    )
    max_tokens: int = setting(
        8192, "Tokens in a micro-batch, for each context-parallel rank. A longer row runs alone.", at_least=1
    )
    share_prefixes: bool = setting(True, "Compute the tokens that rows begin with in common once.")
    head_chunk: int | Auto = setting(
        "auto", "Positions whose logits exist at one time. `auto`: 512 on a CPU, 4096 on a GPU.", at_least=1
    )
    recompute: Literal["none", "full"] = setting(
        "none", "`full` keeps only each layer's input and runs the layer again in the backward pass."
    )
    offload_optimizer: bool = setting(False, "Keep the optimizer's state in host memory between its steps.")
    offload_reference: bool = setting(False, "Keep the reference policy in host memory between its passes.")


@dataclass
class OptimConfig:
    lr: float = setting(1e-6, "AdamW's peak learning rate.", at_least=0)
    weight_decay: float = setting(0.01, "Decoupled, on every parameter.", at_least=0)
    beta1: float = setting(0.9, "The decay of the first moment.", at_least=0, below=1)
    beta2: float = setting(0.999, "The decay of the second moment.", at_least=0, below=1)
    eps: float = setting(1e-8, "Added to the root of the second moment.", above=0)
    clip_grad: float | None = setting(1.0, "The largest gradient norm. `null` does not clip.", above=0)
    schedule: Literal["constant", "linear", "cosine"] = setting("constant", "The rate after warm-up.")
    warmup_steps: int = setting(0, "Rollout steps over which the rate rises to `lr`.", at_least=0)
    decay_steps: int | None = setting(
        None, "After this rollout step the rate is `min_lr`. Default: the last step.", at_least=1
    )
    min_lr: float = setting(0.0, "Where `linear` and `cosine` end.", at_least=0)
    max_skipped: int = setting(3, "This many non-finite gradients in a row stop the run.", at_least=1)


@dataclass
class ParallelConfig:
    tp: int = setting(1, "Tensor-parallel ranks.", at_least=1)
    pp: int = setting(1, "Pipeline stages.", at_least=1)
    cp: int = setting(1, "Context-parallel ranks.", at_least=1)
    ep: int = setting(1, "Expert-parallel ranks.", at_least=1)
    dp: int | Auto = setting(
        "auto", "Data-parallel ranks. `auto`: what remains; for `megarl train` on a CPU, the fewest.", at_least=1
    )
    vpp: int = setting(1, "Virtual stages on each pipeline rank.", at_least=1)
    stage_layers: list[int] | None = setting(
        None, "Layers in each of the `pp` x `vpp` stages. Default: as even as possible.", at_least=1
    )
    sequence_parallel: bool | Auto = setting(
        "auto", "Split norms and residuals over `tp`. `auto`: with `tp` above 1, on a GPU or with experts."
    )
    overlap: bool | Auto = setting("auto", "Reduce gradients during the last backward pass. `auto`: on a GPU.")


@dataclass
class ClusterConfig:
    nodes: int = setting(1, "Machines. More than one needs torchrun or `cluster.address`.", at_least=1)
    address: str | None = setting(None, "A running Ray cluster's `HOST:PORT`, or `auto`. Default: a private one.")
    interface: str | None = setting(None, "The network between machines, such as `ib0`. Default: the one to the head.")
    gpus_per_node: int | Auto = setting("auto", "`auto`: all visible GPUs. 0 runs on the CPU.", at_least=0)
    colocate: bool = setting(True, "Trainer and servers take turns on the same GPUs. A CPU ignores it.")
    threads: int | Auto = setting(
        "auto", "For each CPU rank and server. `auto`: `OMP_NUM_THREADS`, or an even share of cores.", at_least=1
    )
    site_checks: Literal["error", "warn"] = setting(
        "error", "`warn` starts a run although [a check of the machine](doctor.md) says that it would stop."
    )
    timeout_minutes: float = setting(30.0, "A rank that keeps the others waiting this long ends the job.", above=0)


@dataclass
class EvalConfig:
    every: int | None = setting(None, "Steps between evaluations, besides the first and the last.", at_least=1)
    before: bool = setting(True, "Evaluate before training, as step 0.")
    samples: int = setting(1, "Responses to each problem.", at_least=1)
    temperature: float | None = setting(None, "0 is greedy. Default: `rollout.temperature`.", at_least=0)
    max_problems: int | None = setting(
        None, "Use only so many problems: the first of each source, in equal shares.", at_least=1
    )


@dataclass
class CheckpointConfig:
    keep: int = setting(2, "How many of the newest checkpoints are kept.", at_least=1)
    best_metric: str | None = setting(None, "Also save and keep the step that is best by this metric.")
    best_mode: Literal["max", "min"] = setting("max", "Whether more or less of it is better.")
    optimizer_format: OptimizerFormat = setting(
        "reshardable", "`fixed_layout` needs little host memory, but resumes only on the same model split."
    )
    hf_every: int | None = setting(None, "Steps between Hugging Face snapshots.", at_least=1)
    rollback: bool | Auto = setting(
        "auto",
        "Copy the last finished step to host memory, so that it is saved if the next breaks off between its updates. "
        "`auto`: where that fills at most half of a node's memory. Shared GPUs hold it there anyway.",
    )
    final: bool = setting(True, "Save after the last step, so that the run can be extended.")


@dataclass
class TrackingConfig:
    loggers: list[Literal["console", "tensorboard", "wandb"]] = setting(
        ["console"], "The terminal and `metrics.jsonl` are always on."
    )
    project: str = setting("megarl", "W&B's project.")
    entity: str | None = setting(None, "W&B's team or user. Default: the account's own.")
    name: str | None = setting(None, "The run's name in W&B. Default: its folder's.")
    tags: list[str] | None = setting(None, "Its tags there.")


@dataclass
class RunConfig:
    dir: str | None = setting(None, "The run's folder. Default: `runs/` and the config file's name.")
    steps: int | None = setting(None, "Rollout steps. With `epochs` too, the run ends at the first.", at_least=1)
    epochs: int | None = setting(None, "Passes over the data. With neither this nor `steps`, one.", at_least=1)
    seed: int = setting(0, "Decides the order of the data and the samples.", at_least=0)
    save_every: int | None = setting(None, "Steps between checkpoints.", at_least=1)
    save_minutes: float | None = setting(30.0, "Also save when this long has passed since the last.", above=0)
    save_rollouts: bool = setting(False, "Write each step's rows to `rollouts/`.")
    max_restarts: int = setting(0, "How often `megarl train` starts again by itself after a failure.", at_least=0)
    report: bool = setting(False, "End by writing `report.html`, as `megarl report` does.")
    profile_step: int | None = setting(None, "Write a torch profiler trace of this step to `profiles/`.", at_least=1)


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    fp8: Fp8Config = field(default_factory=Fp8Config)
    data: DataConfig = field(default_factory=DataConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    rise: RiseConfig = field(default_factory=RiseConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    tools: ToolsConfig = field(default_factory=ToolsConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    run: RunConfig = field(default_factory=RunConfig)

    @property
    def correction(self) -> Correction:
        if self.algorithm.correction != "auto":
            return self.algorithm.correction
        differs = self.rollout.max_staleness or self.fp8.rollout or self.fp8.recipe
        return "token_truncate" if differs and self.algorithm.old_logprobs == "trainer" else "none"

    def needs(self, objective: Needs | None = None) -> Needs:
        """Return all that the objective, the advantage estimator and the loss settings need from the trainer.

        Pass `Objective.needs` once the objective is loaded. Without it, a plug-in is taken to need the defaults.
        """
        algorithm = self.algorithm
        if objective is None:
            objective = OBJECTIVES[algorithm.objective].needs if algorithm.objective in OBJECTIVES else Needs()
        needs = objective | Needs(
            old_logprobs=bool(algorithm.kl_reward) or self.correction != "none",
            entropy_gradient=bool(algorithm.entropy_coef),
            reference=algorithm.has_reference,
            all_rows=bool(algorithm.entropy_coef or algorithm.kl_coef) or algorithm.has_critic,
        )
        return needs | ADVANTAGES[algorithm.advantage].needs if algorithm.advantage in ADVANTAGES else needs
