"""The parallel layout and the memory settings. They leave the result alone, so most carry over only if given."""

from megarl.config.verl.draft import Draft
from megarl.config.verl.keys import ACTOR, MEGATRON, MODEL, OPTIM, ROLLOUT, TRANSFORMER
from megarl.config.verl.script import Script

# verl's micro-batches rarely hold rows of the greatest length, and megarl's are packed full.
_MOST_DERIVED_TOKENS = 32768


def translate(script: Script, draft: Draft) -> None:
    _machines(script, draft)
    _trainer(script, draft)
    _micro_batches(script, draft)
    _servers(script, draft)


def _machines(script: Script, draft: Draft) -> None:
    draft.copy_if_given("cluster.nodes", "trainer.nnodes")
    draft.copy_if_given("cluster.gpus_per_node", "trainer.n_gpus_per_node")
    if script["trainer.device"] == "cpu":
        draft.set("cluster.gpus_per_node", 0, "trainer.device")
    if script["trainer.nnodes"] > 1:
        draft.warn("Several nodes need torchrun or cluster.address; see docs/clusters.md.")


def _trainer(script: Script, draft: Draft) -> None:
    draft.copy_if_given("parallel.cp", f"{ACTOR}ulysses_sequence_parallel_size")
    draft.copy_if_given("parallel.ep", f"{ACTOR}veomni.expert_parallel_size")
    sizes = {"tp": "tensor_model", "pp": "pipeline_model", "vpp": "virtual_pipeline_model", "ep": "expert_model"}
    for name, source in (sizes | {"cp": "context"}).items():
        draft.copy_if_given(f"parallel.{name}", f"{MEGATRON}{source}_parallel_size")
    draft.copy_if_given("train.offload_optimizer", f"{OPTIM}override_optimizer_config.optimizer_cpu_offload")

    granularity, checkpointing = f"{TRANSFORMER}recompute_granularity", f"{MODEL}enable_gradient_checkpointing"
    if script.uses_megatron or script[granularity]:
        draft.set("train.recompute", "full" if script[granularity] else "none", granularity)
    else:
        draft.set("train.recompute", "full" if script[checkpointing] else "none", checkpointing)
    if not script.uses_megatron and not draft["parallel.tp"] and draft["cluster.gpus_per_node"] not in (0, 1):
        draft.warn("FSDP shards the weights, and megarl needs parallel.tp for that. `megarl plan` lists what fits.")


def _micro_batches(script: Script, draft: Draft) -> None:
    tokens, rows = f"{ACTOR}ppo_max_token_len_per_gpu", f"{ACTOR}ppo_micro_batch_size_per_gpu"
    if script[f"{ACTOR}use_dynamic_bsz"] or (tokens in script and not script[rows]):
        draft.set("train.max_tokens", script[tokens], tokens, f"{ACTOR}use_dynamic_bsz")
    elif script[rows]:
        longest = draft["data.max_prompt_tokens"] + draft["rollout.max_new_tokens"]
        draft.set("train.max_tokens", min(script[rows] * longest, _MOST_DERIVED_TOKENS), rows)


def _servers(script: Script, draft: Draft) -> None:
    tp, ep, dp = (f"{ROLLOUT}{name}_parallel_size" for name in ("tensor_model", "expert", "data"))
    draft.copy_if_given("rollout.tp", tp)
    if script[ep] > 1:  # verl counts the GPUs of one attention rank, and megarl those of the whole server.
        draft.set("rollout.tp", script[tp] * script[dp], tp, dp)
        draft.copy("rollout.ep", ep)
        draft.copy("rollout.attention_dp", dp)
