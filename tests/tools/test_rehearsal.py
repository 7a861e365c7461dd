"""The GPU trainer on fake CUDA tensors: its memory against the plan, its waits, and the faults that it catches."""

import json
import multiprocessing
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from megarl.config.load import load_any_config
from megarl.core.errors import RunError
from megarl.models.families import read_architecture
from megarl.planning.hardware import head_chunk
from megarl.planning.layout import plan_layout
from megarl.planning.memory import rank_parameters
from megarl.planning.plan import plan, spread_gpus
from megarl.trainer.head import Head
from tests.planning.test_plan import GPU_RECIPES, published_gpus, published_model
from tests.support.commands import ROOT
from tools.rehearsal.fake_gpu import DEVICE, FakeGpu
from tools.rehearsal.report import rehearse

pytestmark = pytest.mark.xdist_group("rehearsal")
full = pytest.mark.full

# The published shapes of Qwen2.5-7B, Qwen3-4B and Qwen3-30B-A3B.
QWEN2 = {
    "model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
    "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4,
}  # fmt: skip
TIED = {
    "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 2560, "intermediate_size": 9728,
    "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip
EXPERTS = {
    "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768,
    "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
}  # fmt: skip
# That of Qwen3-235B-A22B.
LARGE = EXPERTS | {
    "hidden_size": 4096, "moe_intermediate_size": 1536, "num_hidden_layers": 94, "num_attention_heads": 64,
    "num_experts_per_tok": 8, "max_position_embeddings": 40960,
}  # fmt: skip


# Those of Qwen3.5-35B-A3B's text model and of DeepSeek-V3, the latter with an eighth of its experts.
LINEAR = {
    "model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 2048, "num_attention_heads": 16,
    "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip
LATENT = {
    "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
    "num_attention_heads": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "n_routed_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 1,
    "max_position_embeddings": 163840,
}  # fmt: skip


@pytest.fixture(scope="module")
def process():
    """A process that imports Megatron once, and has not been patched to be a CPU rank."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hide_gpus) as pool:
        yield pool


def _hide_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _with_fault(fault, *arguments):
    from tools.rehearsal.patches import import_trainer

    import_trainer()
    with mock.patch(*fault) if fault else nullcontext():
        return rehearse(*arguments)


@pytest.fixture
def short_rehearsal(process):
    """A function that rehearses a model at its full width, with few layers."""

    def run(shape, layers, gpus, settings, microbatches=None, fault=None):
        config = load_any_config(ROOT / "conf/grpo_qwen2_5_7b.yaml", settings.split())
        model = read_architecture(shape | {"num_hidden_layers": layers}, "")
        return process.submit(_with_fault, fault, config, model, spread_gpus(config, gpus), microbatches).result()

    return run


def command(*arguments):
    return subprocess.run([sys.executable, "tools/rehearse.py", *arguments], cwd=ROOT, capture_output=True, text=True)


def assert_within_the_plan(result):
    assert result["peak_bytes"] <= result["planned_bytes"] <= 1.25 * result["peak_bytes"]
    assert result["pinned_bytes"] == pytest.approx(result["planned_pinned_bytes"], rel=1e-3)
    assert 1 <= result["host_syncs"] <= 3
    assert all(phase["host_syncs"] <= 3 for phase in result["phases"] if phase["name"] != "build")


def test_the_command_rehearses_a_recipe_at_full_size_from_its_config_json(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN2))
    done = command("grpo_qwen2_5_7b_fp8", f"model.path={tmp_path}", "train.max_tokens=auto", "--gpus", "8", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert all(type(result[key]) is int for key in ("peak_bytes", "planned_bytes", "host_syncs", "collectives"))
    assert_within_the_plan(result)
    config = load_any_config(ROOT / "conf/grpo_qwen2_5_7b_fp8.yaml", ["train.max_tokens=auto"])
    assert result["planned_bytes"] == plan(config, read_architecture(QWEN2, ""), "H100", 8)["trainer_bytes"]
    assert any("without fp8.recipe=blockwise" in note for note in result["notes"])
    assert result["collectives"] > 4 * QWEN2["num_hidden_layers"]
    # While the servers have their turn, next to nothing stays on the GPU.
    left = {phase["name"]: phase["final_bytes"] for phase in result["phases"]}
    assert left["push"] < 2**28 and left["reload"] == left["update"] > 2**34


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parallel.tp=3"], "parallel.tp=3 cannot split"),
        (["train.max_token=1"], "train.max_tokens"),
        (["--gpus=12"], "does not fill nodes"),
        (["model.path=/no/such/folder"], "does not exist"),
    ],
)
def test_a_mistake_exits_2_with_a_short_message(arguments, message, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(QWEN2))
    done = command("grpo_qwen2_5_7b", f"model.path={path}", *arguments, "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr


@full
@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_every_gpu_recipe_is_within_its_plan(recipe, process, sample_data):
    config = load_any_config(ROOT / f"conf/{recipe}.yaml", ["reward.name=math"])
    model = published_model(sample_data, config)
    assert_within_the_plan(process.submit(rehearse, config, model, published_gpus(recipe)).result())


PPO = "algorithm.advantage=gae algorithm.kl_reward=0.01 algorithm.entropy_coef=0.001"
OFFLOADING = "train.offload_optimizer=true train.offload_reference=true"
LAYOUTS = {
    "critic-reference-offloading": (TIED, 2, 4, f"{PPO} {OFFLOADING}"),
    "experts-in-a-pipeline": (EXPERTS, 2, 64, "parallel.pp=2 parallel.ep=32 fp8.rollout=true"),
    "context-parallel": (QWEN2, 3, 8, "parallel.cp=2 train.recompute=none algorithm.kl_coef=0.1"),
    "long-shared-prompts": (TIED, 2, 2, "parallel.tp=1 data.max_prompt_tokens=16000 rollout.samples=64"),
    "lora": (QWEN2, 3, 1, f"parallel.tp=1 lora.rank=32 {PPO}"),
    "linear-attention": (LINEAR, 4, 64, "parallel.cp=2 parallel.ep=64 train.routing_replay=true train.recompute=none"),
}
MORE_LAYOUTS = {
    "linear-attention-recomputed": (LINEAR, 4, 64, "parallel.tp=1 parallel.ep=64 train.head_chunk=256"),
    "latent-attention": (LATENT, 2, 32, "parallel.tp=8 parallel.ep=32 train.routing_replay=true train.recompute=none"),
    "latent-attention-recomputed": (LATENT, 2, 32, "parallel.tp=4 parallel.cp=2 parallel.ep=32"),
    "lora-kept": (TIED, 4, 4, "lora.rank=64 parallel.pp=2 train.recompute=none"),
    "lora-on-experts": (EXPERTS, 2, 16, "lora.rank=16 parallel.ep=16"),
    "keys-in-one-call": (TIED, 2, 2, "parallel.tp=1 data.max_prompt_tokens=16000 rollout.samples=16"),
    "interleaved": (QWEN2, 8, 8, "parallel.pp=2 parallel.vpp=2 train.recompute=none"),
    "four-stages": (TIED, 9, 8, "parallel.pp=4 train.recompute=none"),
    "rows-beyond-the-budget": (QWEN2, 4, 4, "parallel.pp=2 data.max_prompt_tokens=null train.max_tokens=4096"),
    "no-sequence-parallel": (TIED, 4, 4, "parallel.tp=4 parallel.sequence_parallel=false train.recompute=none"),
    "no-sharing": (QWEN2, 3, 1, "parallel.tp=1 train.share_prefixes=false train.minibatch_rows=null"),
    "more-ranks-than-key-heads": (EXPERTS, 3, 32, "parallel.tp=8 parallel.ep=32 train.recompute=none"),
    "experts-kept": (EXPERTS, 4, 32, "parallel.tp=1 parallel.ep=32 train.recompute=none"),
    "float32": (TIED, 2, 2, "model.dtype=float32 train.max_tokens=4096 train.recompute=none"),
    "sdpa": (QWEN2, 2, 4, "parallel.tp=4 model.attention=sdpa train.max_tokens=8192 train.head_chunk=256"),
    "separate-servers": (QWEN2, 4, 8, "cluster.colocate=false train.max_tokens=4096 train.head_chunk=256"),
    "many-replicas": (QWEN2, 12, 64, "parallel.tp=1 train.max_tokens=3072 train.head_chunk=128"),
    "optimizer-dominates": (QWEN2, 4, 1, f"parallel.tp=1 train.max_tokens=4096 {PPO} {OFFLOADING}"),
    "context-parallel-sharing": (TIED, 3, 4, "parallel.tp=1 parallel.cp=4 data.max_prompt_tokens=30000"),
}


@pytest.mark.parametrize("name", [*LAYOUTS, *(pytest.param(name, marks=full) for name in MORE_LAYOUTS)])
def test_other_layouts_and_settings_are_within_their_plans(name, short_rehearsal):
    result = short_rehearsal(*(LAYOUTS | MORE_LAYOUTS)[name])
    assert_within_the_plan(result)
    assert {0, result["layout"]["pp"] - 1} <= {phase["stage"] for phase in result["phases"]}


@pytest.mark.parametrize(
    "settings",
    [
        f"{PPO} {OFFLOADING} algorithm.objective=acpo algorithm.correction=token_truncate",
        *(
            pytest.param(settings, marks=full)
            for settings in (
                "algorithm.objective=cispo algorithm.kl_coef=0.1 algorithm.correction=sequence_mask",
                "algorithm.objective=ar_lopti",
                "algorithm.objective=entropy_top model.attention=sdpa train.max_tokens=4096",
            )
        ),
    ],
)
def test_more_microbatches_add_neither_waits_nor_memory(settings, short_rehearsal):
    few, many = (short_rehearsal(QWEN2, 1, 4, settings, microbatches) for microbatches in (4, 10))
    assert many["collectives"] > few["collectives"] and many["host_syncs"] == few["host_syncs"] == 1
    for before, after in list(zip(few["phases"], many["phases"], strict=True))[1:]:
        assert after["syncs_by_line"] == before["syncs_by_line"] and after["host_syncs"] <= 3
        assert after["peak_bytes"] == pytest.approx(before["peak_bytes"], abs=2**20)


@pytest.mark.parametrize("stage", [pytest.param(0, marks=full), pytest.param(1, marks=full), 7])
def test_an_update_of_235b_on_512_ranks_has_bounded_collectives_and_bytes(stage, process):
    """The rehearsal's two updates have one micro-batch and three, which tells their part from the fixed part."""
    config, model = load_any_config(ROOT / "conf/grpo_qwen3_235b_a22b.yaml", []), read_architecture(LARGE, "")
    layout = plan_layout(config.parallel, model, 512, on_gpu=True)
    result = process.submit(rehearse, config, model, 8, 3, stage * 512 // layout.pp).result()
    updates = [phase for phase in result["phases"] if phase["name"] == "update"]

    def split(key):
        """Return the part that each update has once, and that of each micro-batch, by kind of collective."""
        one, three = (Counter(update[key]) for update in updates)
        each = Counter({kind: more // 2 for kind, more in (three - one).items()})
        return one - each, each

    (calls, calls_each), (size, size_each) = split("collectives"), split("collective_bytes")
    on_host = {kind: count for kind, count in calls.items() if kind.startswith("gloo")}
    assert on_host == {"gloo allreduce": 4} and size["gloo allreduce"] < 200
    assert all(kind.startswith("nccl") for kind in calls_each) and result["host_syncs"] == 1

    layers, activation_bytes = layout.stage_layers[stage], 2 * config.train.max_tokens * model.hidden
    assert 20 * layers < calls_each.total() <= 21 * layers + 12
    assert 30 * layers * activation_bytes < size_each.total() < 35 * layers * activation_bytes

    # Float32 gradients are reduced once, and bfloat16 weights gathered once. Each call also has the rank's shard.
    dense, experts = rank_parameters(model, layout, stage)
    shard = dense / (layout.dp * layout.cp) + experts / (512 // layout.pp // layout.ep)
    assert size.total() == pytest.approx((4 + 2) * (dense + experts + shard), rel=0.01)
    assert calls.total() <= (160 if stage == 0 else 12)  # Megatron cuts only the first stage's gradients into buckets.


def left_on_the_cpu(array, _device):
    return torch.from_numpy(array)


def reduce_on_the_cpu(head, tensor, *_):
    dist.all_reduce(tensor.cpu(), group=head.group)


def join_without_gloo(*_):
    dist.init_process_group("nccl")


def skip_reload(_offloaded):
    pass


def read_every_loss(_aggregator, values, *_):
    copy = values.detach().clone()
    copy[copy > 0] = 0  # This alone does not wait.
    copy[copy > 1] = copy.sum()
    return values.sum() * copy[torch.tensor([0])].sum().item()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("megarl.models.rope.to_device", left_on_the_cpu), "both the CPU and the GPU, at megarl.models.rope"),
        (("megarl.trainer.head.Head.all_reduce", reduce_on_the_cpu), "allreduce over nccl was given a CPU tensor"),
        (("tools.rehearsal.rank.join_ranks", join_without_gloo), "CPU tensor, at megarl.trainer.collectives"),
        (("megarl.trainer.offload.Offloaded.reload", skip_reload), "a tensor that is offloaded"),
    ],
)
def test_a_planted_fault_ends_the_rehearsal(fault, message, short_rehearsal):
    with pytest.raises(RunError, match=message):
        short_rehearsal(QWEN2, 1, 2, f"{OFFLOADING} train.minibatch_rows=null", fault=fault)


def test_a_planted_wait_in_each_microbatch_is_counted(short_rehearsal):
    fault = "megarl.algorithms.aggregation.Aggregator.__call__", read_every_loss
    assert short_rehearsal(QWEN2, 1, 2, "", microbatches=5, fault=fault)["host_syncs"] == 1 + 3 * 5


class Traffic(FakeGpu):
    """Adds up the bytes that operators read and write."""

    moved = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        is_sparse = "gather" in operator.__name__ or "scatter" in operator.__name__  # One value for each position.
        if operator.namespace == "aten" and not operator.is_view and not is_sparse:
            self.moved += sum(leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor))
        return result


def _head_traffic(positions, vocabulary, hidden, chunk):
    from tools.rehearsal import patches

    gpu = Traffic()
    patches.install(gpu, mock.Mock(), rank=0, ranks=4)
    dist.init_process_group("nccl")
    with gpu.running(), gpu.recorder.phase("head"):
        inputs = [torch.empty(rows, hidden, dtype=torch.bfloat16, device=DEVICE) for rows in (positions, vocabulary)]
        head, targets = Head(4 * vocabulary, 1, chunk, dist.group.WORLD), inputs[0].new_empty(positions, dtype=int)
        head(*(tensor.requires_grad_() for tensor in inputs), targets)[0].sum().backward()
    return gpu.moved, gpu.recorder.phases[0].collectives.total()


def _forked(function, *arguments):
    from tools.rehearsal.patches import import_trainer

    import_trainer()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def test_the_head_keeps_to_its_budget_of_bytes_and_collectives(process):
    positions, vocabulary, hidden = 32768, 152064 // 4, 3584
    chunk = head_chunk(load_any_config(ROOT / "conf/acpo_offpolicy.yaml", []), on_gpu=True)
    moved, collectives = process.submit(_forked, _head_traffic, positions, vocabulary, hidden, chunk).result()
    # Uncompiled, 76 bytes for each logit, and the rest for its share of the weight and of the weight's gradient.
    assert moved / (positions * vocabulary) < 100 and collectives == 2
