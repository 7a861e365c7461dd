"""The keys of verl that no megarl setting stands for: those that leave the result alone, and missing features."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from megarl.config.verl.keys import ACTOR, MEGATRON, MODEL, ROLLOUT, TRANSFORMER


class Unsupported(NamedTuple):
    """A feature that megarl lacks. A key of it is accepted only at a value in `off`, or at null."""

    off: tuple[Any, ...]
    reason: str


def _under(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


def _lacking(reason: str, keys: dict[str, Any]) -> dict[str, Unsupported]:
    return {key: Unsupported(off if isinstance(off, tuple) else (off,), reason) for key, off in keys.items()}


# In both tables `*` stands for any text. This one is consulted first.
UNSUPPORTED = {
    **_lacking("megarl has no reward model; use a reward file or a judge", {"reward.reward_model.enable": False}),
    **_lacking(
        "megarl takes a reward function, and no reward manager",
        {"reward.reward_manager.source": "register", "reward.reward_manager.module.path": ()},
    ),
    **_lacking(
        "megarl does not load this file or class",
        {f"{ROLLOUT}router_config_path": (), f"{ROLLOUT}quantization_config_file": (), "trainer.*_callback_class": ()},
    ),
    **_lacking("megarl does not call Sandbox Fusion", {"*sandbox_fusion.url": ()}),
    **_lacking(
        "verl's tools and agent loops do not load; docs/agents.md shows megarl's",
        {
            f"{ROLLOUT}multi_turn.enable": False,
            f"{ROLLOUT}agent.default_agent_loop": "single_turn_agent",
            f"{ROLLOUT}agent.agent_loop_config_path": (),
            f"{ROLLOUT}agent.custom_async_server.*": (),
            "*.tool_config_path": (),
            "*.function_tool_path": (),
        },
    ),
    **_lacking("this is not translated; docs/distillation.md shows megarl's", {"distillation.enabled": False}),
    **_lacking(
        "verl's asynchronous trainers are not translated; see `rollout.max_staleness`",
        {"trainer.v1.trainer_mode": "sync", "actor_rollout_ref.hybrid_engine": True, f"{ROLLOUT}over_sample_rate": 0},
    ),
    **_lacking(
        "megarl reads all rows of the files with its own loader",
        {
            "data.train_max_samples": -1,
            "data.custom_cls.*": (),
            "data.sampler.class_*": (),
            "trainer.v1.sampler.custom_sampler.*": (),
            "trainer.v1.sampler.sync_refill_failed_groups": False,
            "data.reward_fn_key": "data_source",
        },
    ),
    **_lacking(
        "megarl takes the model's folder as it is, so make this change in a copy of the folder",
        {
            "data.apply_chat_template_kwargs.*": (),
            "data.tokenizer": (),
            f"{MODEL}custom_chat_template": (),
            f"{MODEL}hf_config_path": (),
            f"{MODEL}external_lib": (),
            f"{MODEL}override_config.*_pdrop": 0,
            f"{MODEL}override_config.*dropout": 0,
        },
    ),
    **_lacking(
        "megarl trains plain LoRA on the policy alone, with no dropout, on `lora.targets`",
        {
            "*.lora.type": "lora",
            "*.lora.dropout": 0,
            "*.exclude_modules": ([],),
            "*.lora.lora_A_init_method": ("xavier", "kaiming"),
            "*.lora.lora_B_init_method": "zero",
            "critic.model.lora*rank": 0,
        },
    ),
    **_lacking("give the adapter's folder as `model.path` instead", {"*.lora?adapter_path": ()}),
    **_lacking(
        "megarl adds no router loss",
        {
            "*.moe_aux_loss_coeff": 0,
            "*.moe_z_loss_coeff": 0,
            "*.moe_router_load_balancing_type": "none",
        },
    ),
    **_lacking("megarl has no multi-token prediction", {"*.mtp.enable": False}),
    **_lacking("megarl has no quantization-aware training", {"*.qat.enable": False}),
    **_lacking(
        "megarl has AdamW, with a warm-up from 0 and one decay",
        {
            "*.optim.optimizer": ("AdamW", "adam", "adamw"),
            "*.optim.optimizer_impl": "torch.optim",
            "*.optim.num_cycles": 0.5,
            "*.optim.lr_warmup_init": 0,
            "*.optim.weight_decay_incr_style": "constant",
        },
    ),
    **_lacking(
        "megarl does not shuffle rows; `rollout.shuffle_groups` shuffles whole groups",
        {f"{ACTOR}shuffle": False, "critic.shuffle": False},
    ),
    **_lacking("megarl trains on sampled responses", {f"{ROLLOUT}do_sample": True}),
    **_lacking(
        "megarl lacks this method",
        {
            "algorithm.use_pf_ppo": False,
            "algorithm.rollout_correction.rollout_rs": (),
            "algorithm.rollout_correction.rollout_is_batch_normalize": False,
            "algorithm.rollout_correction.loss_type": "ppo_clip",
            f"{ROLLOUT}use_fire_sampling": False,
            f"{ROLLOUT}repetition_penalty": 1,
        },
    ),
    **_lacking("see `rollout.replay` for training on saved rollouts", {"skip.*.enable": False}),
    **_lacking("remove it, and pass the config to `megarl eval`", {"trainer.val_only": False}),
}

# These tune verl's speed, memory, kernels or logs, or are details of a feature whose switch is checked elsewhere.
HARMLESS = [
    *_under("", "hydra.* ray_init.* ray_kwargs.* transfer_queue.* global_profiler.* *.profiler.* *.nccl_timeout"),
    *_under("", "*.checkpoint.* *.mtp.* *.qat.* distillation.* skip.* *sandbox_fusion.* *.trust_remote_code *.use_shm"),
    *_under("", "actor_rollout_ref.ref.* *.fsdp_config.* *.veomni.* *.torchtitan.* *.use_remove_padding"),
    *_under(
        "data.",
        "val_batch_size dataloader_num_workers filter_overlong_prompts_workers return_* "
        "validation_shuffle video_key audio_key image_patch_size",
    ),
    *_under(
        MODEL,
        "enable_activation_offload use_fused_kernels fused_kernel_options.* use_liger tiled_mlp.* lora.merge "
        "lora.dtype lora.a2a_experimental lora.dropout_position lora.freeze_vision_* lora.freeze_language_model "
        "override_config.*attn_implementation",
    ),
    *_under(
        ACTOR,
        "ppo_micro_batch_size use_torch_compile use_fused_kernels use_prefix_grouper entropy_checkpointing "
        "entropy_from_logits_* calculate_* pad_to_length data_loader_seed freeze_vision_tower policy_loss.*_cov_* "
        "policy_loss.ppo_kl_coef policy_loss.dro_beta",
    ),
    *_under(
        "*.optim.",
        "total_training_steps zero_indexed_step use_* *_dtype lr_wsd_* muon_* override_optimizer_config.*offload* "
        "override_optimizer_config.overlap_* override_optimizer_config.use_precision_aware_optimizer",
    ),
    *_under(
        MEGATRON,
        "*_offload *_mbridge dist* use_distributed_optimizer use_megatron_fsdp sequence_parallel seed pad_* "
        "expert_tensor_parallel_size dynamic_context_parallel max_seqlen_per_dp_cp_rank override_ddp_config.* "
        "entropy_from_logits_* forward_only router_replay.*_file",
    ),
    *_under(
        TRANSFORMER,
        "recompute_* *_fusion attention_backend use_flash_attn use_naive_l2norm use_fused_* persist_layer_norm "
        "moe_router_dtype moe_token_dispatcher_type moe_grouped_gemm moe_enable_deepep moe_shared_expert_overlap "
        "num_layers_in_*_pipeline_stage account_for_*_in_pipeline_split pipeline_model_parallel_layout "
        "deallocate_pipeline_outputs sequence_parallel",
    ),
    *_under(
        ROLLOUT,
        "mode gpu_memory_utilization log_prob_* calculate_log_probs logprobs_mode max_num_* enable_chunked_prefill "
        "enable_prefix_caching enforce_eager cudagraph_capture_sizes free_cache_engine multi_stage_wake_up "
        "load_format layered_summon checkpoint_engine.* update_weights_bucket_megabytes disable_log_stats "
        "pipeline_model_parallel_size nnodes n_gpus_per_node disaggregation.* scheduling_policy seed "
        "full_determinism skip_tokenizer_init prometheus.* trace.* moe_load_balance_metrics_interval multi_turn.* "
        "agent.num_workers moe_tensor_parallel_size",
    ),
    *_under(
        f"{ROLLOUT}engine_kwargs.*.",
        "compilation_config* *_backend mm_processor_cache_gb disable_* enable_* swap_space *cuda_graph* max_num_* "
        "chunked_prefill_size max_running_requests batch_wait_* moe_config.backend",
    ),
    *_under("algorithm.", "kl_ctrl.horizon kl_ctrl.target_kl pf_ppo.* filter_groups.max_* *.rollout_rs_threshold"),
    *_under(
        "critic.",
        "strategy *_micro_batch_size* *_max_token_len_per_gpu use_dynamic_bsz ulysses_sequence_parallel_size fsdp.* "
        "megatron.* model.enable_* model.use_* model.tokenizer_path data_loader_seed model.lora* "
        "model.target_modules model.fused_kernel_options.* model.tiled_mlp.*",
    ),
    *_under(
        "reward.",
        "num_workers reward_model.* reward_manager.module.name reward_kwargs.overlong_buffer_cfg.log",
    ),
    *_under("reward_model.", "model.* rollout.* *micro_batch_size* num_workers launch_reward_fn_async use_*"),
    *_under("reward_model.", "enable_resource_pool n_gpus_per_node nnodes strategy megatron.* ulysses_*"),
    *_under(
        "trainer.",
        "balance_batch log_val_generations val_generations_to_log_to_wandb validation_data_dir default_hdfs_dir "
        "resume_from_path del_local_ckpt_after_load max_critic_ckpt_to_keep remove_previous_ckpt_in_save "
        "esi_redundant_time ray_wait_register_center_timeout use_legacy_worker_impl v1.* profile_steps",
    ),
]


def unsupported(key: str) -> Unsupported | None:
    """Return the missing feature that a key belongs to, if there is one."""
    return next((feature for pattern, feature in UNSUPPORTED.items() if fnmatchcase(key, pattern)), None)


def is_harmless(key: str) -> bool:
    """Return whether a key that is neither translated nor unsupported leaves the result alone."""
    return any(fnmatchcase(key, pattern) for pattern in HARMLESS)
