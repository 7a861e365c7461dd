"""Turning a config into a `Job`, with every check that takes only seconds, before Ray starts or a model loads."""

import asyncio
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch

from megarl.checkpoint.model_folder import ModelFolder, open_model
from megarl.config.plugin_settings import check_declared_settings
from megarl.config.row_sources import needs_engines, row_source
from megarl.config.rules import plugin_references
from megarl.config.schema import Config, ParallelConfig
from megarl.config.tasks import has_held_out, task_configs, task_specs
from megarl.core.errors import UserError, nearest
from megarl.core.files import user_path
from megarl.core.plugins import check_location, load_plugin, split_reference
from megarl.data.problems import read_problems
from megarl.data.reading.readers import data_sources, sources_fingerprint
from megarl.envs.registry import environment_spec
from megarl.launch.devices import describe_machine, fixed_threads
from megarl.launch.frozen_models import open_frozen_models
from megarl.launch.server_args import check_server_args
from megarl.launch.starting_model import open_starting_model
from megarl.models.architecture import Architecture
from megarl.models.kernels import Kernels
from megarl.models.layout import Layout
from megarl.planning.fit import check_memory, check_servers
from megarl.planning.hardware import Machine, choose_kernels
from megarl.planning.job import Job
from megarl.planning.layout import plan_layout
from megarl.planning.lora import check_continues
from megarl.planning.placement import Placement, count_ranks, place
from megarl.planning.scoring_models import policy_layout, scoring_kernels, scoring_model_specs
from megarl.rewards.scorer import check_reward
from megarl.rollout.sources.choose import check_source_rows, check_source_settings, source_has_routes
from megarl.tracking.metric_reference import METRICS
from megarl.tracking.run_folder import RunFolder
from megarl.tracking.trackers import check_installed

_EARLY_PROBLEMS = 1000  # Enough to show a file's form. The coordinator reads all of it, still before a model loads.


def prepare_job(config: Config, machines: Sequence[Machine] | None = None, ranks: int | None = None) -> Job:
    """Check a training config, and return its job: the model, the layout, the kernels and the placement.

    `machines` defaults to this machine. `ranks` is the number that torchrun started, or None if Ray will start them. A
    mistake raises UserError.
    """
    machines = _checked_machines(config, machines)
    machine, gpus = machines[0], len(machines[0].gpus)
    RunFolder(user_path(config.run.dir)).check_version()
    _check_best_metric(config)
    check_installed(config)
    _check_plugins(config)
    _check_plugin_settings(config)
    if needs_engines(config):
        _check_data_and_reward(config)
    inputs = _data_fingerprint(config) if row_source(config).reads_data else {}
    check_source_settings(config)

    def plan_for(model: Architecture) -> tuple[Layout, Kernels, Placement]:
        if any((task.data.max_prompt_tokens or 0) >= model.context for task in task_configs(config)):
            raise UserError(f"data.max_prompt_tokens can be at most {model.context - 1} for this model.")
        if config.train.routing_replay is True and not model.experts:
            raise UserError("train.routing_replay needs a model with experts. Set it to false.")
        layout = policy_layout(config, model, ranks or count_ranks(config, gpus), bool(gpus))
        kernels, placement = choose_kernels(config, machine, model), place(config, gpus, layout.ranks, bool(ranks))
        for spec in scoring_model_specs(config, model, layout):
            scoring_kernels(spec, config, machine, kernels)
        check_memory(config, model, layout, machine, placement.max_ranks_per_node())
        if needs_engines(config):
            check_servers(config, model, machine)
        return layout, kernels, placement

    model, fingerprints = open_starting_model(config, check=plan_for)
    if config.train.routing_replay == "auto":
        replays = bool(model.architecture.experts) and source_has_routes(config)
        config = replace(config, train=replace(config.train, routing_replay=replays))
    job = _job(config, model, *plan_for(model.architecture), machines, inputs | fingerprints)
    check_continues(job.lora, model.adapter)
    check_source_rows(config, model.architecture)
    return replace(job, frozen_models=open_frozen_models(config, model, job.layout))


def prepare_evaluation(config: Config, machines: Sequence[Machine] | None) -> Job:
    """Check an evaluation's config, and return a job that has engines but no trainer ranks."""
    machines = _checked_machines(config, machines)
    if config.fp8.rollout:
        raise UserError(
            "fp8.rollout needs a trainer to quantise the weights, and an evaluation has none. Set fp8.rollout=false."
        )
    placement = place(config, len(machines[0].gpus), ranks=0, spread=False)
    _check_plugins(config)
    _check_data_and_reward(config)
    model = open_model(
        config.model.path, "model.path", lambda shape: check_servers(config, shape, machines[0]), needs_tokenizer=True
    )
    layout = plan_layout(ParallelConfig(), model.architecture, 1, on_gpu=False)
    return _job(config, model, layout, Kernels(), placement, machines, {})


def _job(
    config: Config,
    model: ModelFolder,
    layout: Layout,
    kernels: Kernels,
    placement: Placement,
    machines: tuple[Machine, ...],
    inputs: dict[str, str],
) -> Job:
    """Return the job with its number of servers resolved, after checking its tokenizer and engine if it has servers."""
    if placement.servers:
        config = replace(config, rollout=replace(config.rollout, servers=len(placement.servers)))
    job = Job(config, model, layout, kernels, machines, placement, inputs, fixed_threads(config))
    if placement.servers:
        model.check_tokenizer()
        _check_engine(job)
    return job


def _checked_machines(config: Config, machines: Sequence[Machine] | None) -> tuple[Machine, ...]:
    """Return the machines, or this one by default, after checking their number and that they are alike."""
    if machines is None and config.cluster.nodes > 1:
        raise UserError("cluster.nodes above 1 needs torchrun, or a running Ray cluster in cluster.address.")
    machines = machines or [describe_machine(config.cluster.gpus_per_node)]
    if len(machines) != config.cluster.nodes:
        raise UserError(
            f"cluster.nodes={config.cluster.nodes}, but torchrun runs on {len(machines)} node(s). Make them agree."
        )
    for machine in machines:
        if len({(len(m.gpus), m.capability, m.has_te, m.has_apex, m.has_fla) for m in (machine, machines[0])}) > 1:
            raise UserError(f"All machines need the same GPUs and libraries, but {machine} differs from {machines[0]}.")
    return tuple(machines)


def _check_plugins(config: Config) -> None:
    for key, reference in plugin_references(config):
        check_location(key, split_reference(key, reference)[0])


def _check_plugin_settings(config: Config) -> None:
    """Check `algorithm.kwargs` against what the plug-ins declare. They are loaded here only if it has any."""
    if given := config.algorithm.kwargs:
        readers = ("algorithm.objective", "algorithm.advantage", *["rollout.environment"] * needs_engines(config))
        references = [reference for reference in plugin_references(config) if reference[0] in readers]
        check_declared_settings(given, [load_plugin(*reference) for reference in references])


def _check_data_and_reward(config: Config) -> None:
    for spec in task_specs(config):
        with spec.named_in_errors():
            _check_task(spec.config)


def _check_task(config: Config) -> None:
    """Read the start of each data file, load the reward, and check the environment's setup."""
    train, held_out = data_sources("data.train", config.data.train), data_sources("data.eval", config.data.eval)
    for sources, needs_answers in ((train, config.needs_answers), (held_out, config.grades_by_answers)):
        for source in sources:
            read_problems(source, config.data, needs_answers, _EARLY_PROBLEMS)
    for part in config.reward.parts:
        if part.config.path or part.config.name == "code":
            asyncio.run(check_reward(part.config, f"{part.key}.path"))
    environment_spec(config).check_setup()


def _data_fingerprint(config: Config) -> dict[str, str]:
    """Return the fingerprint of each task's training data, under its config key."""
    given = {spec.key("data.train"): spec.config.data.train for spec in task_specs(config) if spec.weight}
    return {key: sources_fingerprint(data_sources(key, value)) for key, value in given.items()}


def _check_best_metric(config: Config) -> None:
    name = config.checkpoint.best_metric
    if name and not any(fnmatch(name, re.sub(r"[A-Z]+", "*", known)) for known in METRICS):
        raise UserError(f"checkpoint.best_metric: there is no metric {name}. Did you mean {nearest(name, METRICS)}?")
    if name and name.startswith("eval/") and not has_held_out(config):
        raise UserError(f"checkpoint.best_metric={name} needs held-out problems. Set data.eval.")
    if name == "eval/loss" and config.checkpoint.best_mode == "max":
        raise UserError("checkpoint.best_metric=eval/loss is best where it is lowest. Set checkpoint.best_mode=min.")


def _check_engine(job: Job) -> None:
    """Raise UserError if the engine is not installed, or cannot honour the settings."""
    rollout = job.config.rollout
    if job.engine == "sglang" and importlib.util.find_spec("sglang") is None:
        raise UserError("rollout.engine=sglang needs SGLang. Run `make install-sglang`, or set rollout.engine=local.")
    sglang_only = {
        "rollout.server_args": rollout.server_args,
        "rollout.tp": rollout.tp > 1,
        "fp8.rollout": job.config.fp8.rollout,
        "cluster.colocate" if job.on_gpu else "rollout.push": job.placement.is_shared,
    }
    if job.engine != "sglang" and (key := next(filter(sglang_only.get, sglang_only), None)):
        raise UserError(f"The value of {key} needs SGLang. Set rollout.engine=sglang, or change that value.")
    check_server_args(rollout.server_args, job.placement.server_nodes > 1, bool(job.served_lora))
