"""The work of `megarl data check`: reading data files as a run would, and collecting its warnings."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from megarl.checkpoint.model_folder import open_without_weights
from megarl.config.schema import Config
from megarl.config.tasks import task_specs
from megarl.core.errors import UserError
from megarl.core.records import Messages, Notice, Problem, RewardContext
from megarl.data.chat_template import reasoning_markers
from megarl.data.problems import read_problems
from megarl.data.prompts import PromptEncoder, load_prompts
from megarl.data.reading.readers import Source, data_sources
from megarl.data.store import ProblemStore
from megarl.envs.preview import Preview, Prompted, open_dialogue, preview_prompts
from megarl.rewards.scorer import Scorer, make_scorer
from megarl.rollout.data_checks import (
    ROWS_PER_FILE,
    SCANNED_ROWS,
    check_files,
    check_overlap,
    check_sample,
    decode_prompt,
    sample_rows,
    spread,
)
from megarl.rollout.prompt_checks import check_prompts
from megarl.rollout.supervised_data import SupervisedData

_EXAMPLES = 3


@dataclass(frozen=True)
class FileReport:
    """What was read from some data files, and the warnings about it."""

    problems: list[Sequence[Problem]]  # The training set's, then any held-out ones.
    skipped: list[str]  # Why each skipped row was skipped.
    examples: Sequence[tuple[str | Messages, object]]  # The first prompts, each with its answer.
    notices: list[Notice]
    token_counts: list[int] | None = None  # Each prompt's length, if a config names a model.


async def check_data(config: Config, source: Source | None, has_model: bool) -> FileReport:
    """Check `source` or, if it is None, the config's own training and held-out files.

    With `has_model`, prompts are also tokenised with the config's model.
    """
    if config.algorithm.is_supervised:
        return _check_demonstrations(config, source)
    if config.tasks and source is None:
        return await _check_tasks(config)
    scorer = make_scorer(replace(config.reward, workers=1))  # It starts when it is first used.
    try:
        if source is None:
            train, held_out = data_sources("data.train", config.data.train), data_sources("data.eval", config.data.eval)
            return await _check_with_model(config, train, held_out, scorer)
        if not has_model:
            return await _check_alone(config, source, scorer)
        report = await _check_with_model(config, [source], [], scorer)
        return replace(report, notices=report.notices + _compare_with_config(config, source, report.problems[0]))
    finally:
        await scorer.close()


async def _check_tasks(config: Config) -> FileReport:
    """Check each task's files with its own settings, and show the first example of each."""
    reports, notices = [], list[Notice]()
    for spec in (spec for spec in task_specs(config) if spec.config.data.train or spec.config.data.eval):
        with spec.named_in_errors():
            reports.append(await check_data(spec.config, None, has_model=True))
        notices += (replace(notice, text=spec.labelled(notice.text)) for notice in reports[-1].notices)
    return FileReport(
        [problems for report in reports for problems in report.problems],
        [reason for report in reports for reason in report.skipped],
        [report.examples[0] for report in reports],
        notices,
        [count for report in reports for count in report.token_counts or ()],
    )


def _check_demonstrations(config: Config, source: Source | None) -> FileReport:
    """Tokenise supervised data as a run would. Each row stands as a problem, whose answer is what it trains on."""
    named = {"training": [source] if source else data_sources("data.train", config.data.train)}
    named["held-out"] = [] if source else data_sources("data.eval", config.data.eval)
    if not any(named.values()):
        raise UserError("The config names no data. Set data.train or data.eval, or name a file.")
    model = open_without_weights(config.model.path, "model.path")
    problems, token_counts, skipped, notices = ProblemStore(), [], [], []
    for name, sources in named.items():
        if sources:
            data = SupervisedData(config, model, sources)
            for row in chain.from_iterable(map(data.rows, range(len(data)))):
                problems.append(
                    Problem(data.tokenizer.decode(row.prompt_ids), data.tokenizer.decode(row.output_ids), name)
                )
                token_counts.append(len(row.prompt_ids))
            skipped += data.read.skipped
            notices += data.warnings(name)
    examples = [(problem.prompt, problem.answer) for problem in problems[:_EXAMPLES]]
    return FileReport([problems], skipped, examples, notices, token_counts)


async def _check_alone(config: Config, source: Source, scorer: Scorer) -> FileReport:
    """Run the checks that need no tokenizer on one source."""
    read = read_problems(source, config.data, needs_answer=True)
    sample = [read.problems[number] for number in spread(range(len(read.problems)), ROWS_PER_FILE)]
    notices = await check_sample(
        config, [Preview(problem, RewardContext(problem.prompt)) for problem in sample], scorer
    )
    notices += check_files(config, [read.problems], {source.given: read.unused_fields})
    examples = [(problem.prompt, problem.answer) for problem in read.problems[:_EXAMPLES]]
    return FileReport([read.problems], read.skipped, examples, notices)


async def _check_with_model(
    config: Config, train_sources: list[Source], held_out_sources: list[Source], scorer: Scorer
) -> FileReport:
    """Run every check that a run makes of its data, with the tokenizer of the config's model."""
    if not train_sources and not held_out_sources:
        raise UserError("The config names no data. Set data.train or data.eval, or name a file.")
    model = open_without_weights(config.model.path, "model.path")
    tokenizer, context = model.load_tokenizer(), model.architecture.context
    reasoning = reasoning_markers(config.reward, tokenizer)
    train, held_out = sets = [  # With no limit, so that the lengths of overlong prompts are seen.
        load_prompts(train_sources, config.data, tokenizer, sys.maxsize, config.needs_answers, reasoning),
        load_prompts(held_out_sources, config.data, tokenizer, sys.maxsize, config.grades_by_answers, reasoning),
    ]
    notices = [Notice(warning, True) for warning in check_prompts(config, model, tokenizer, sets)]

    limit, encoder = config.data.max_prompt_tokens or context - 1, PromptEncoder(config.data, tokenizer, reasoning)
    token_counts = [len(ids) for prompts in sets for ids in prompts.ids]
    if overlong := sum(count > limit for count in token_counts):
        text = f"{overlong} prompts are longer than {limit} tokens, and data.overlong is {config.data.overlong}"
        notices.append(Notice(text, warning=True))

    def as_cut(row: Prompted) -> Prompted:
        problem, ids = row
        is_cut = len(ids) > limit and config.data.overlong.startswith("cut")
        return problem, np.array(encoder.cut(ids.tolist(), limit)) if is_cut else ids

    rows = chain.from_iterable(zip(prompts.problems, prompts.ids, strict=True) for prompts in sets)
    async with open_dialogue(config, tokenizer, scorer, context) as dialogue:
        firsts = preview_prompts(config, tokenizer, [*map(as_cut, islice(rows, _EXAMPLES))], dialogue)
        sample = preview_prompts(config, tokenizer, [*map(as_cut, sample_rows(sets))], dialogue)
    notices += await check_sample(config, sample, scorer)
    notices += check_files(config, [train.problems, held_out.problems], train.unused_fields | held_out.unused_fields)
    notices += check_overlap(config, train.problems, held_out.problems)
    examples = [(decode_prompt(tokenizer, first), first.problem.answer) for first in firsts]
    return FileReport(
        [train.problems, held_out.problems], train.skipped + held_out.skipped, examples, notices, token_counts
    )


def _compare_with_config(config: Config, source: Source, problems: Sequence[Problem]) -> list[Notice]:
    """Warn of overlap with the config's training set if `source` is held out, and otherwise with its held-out set."""
    try:
        held_out = data_sources("data.eval", config.data.eval)
        is_held_out = any(_is_same(source, other) for other in held_out)
        notices = []
        for other in data_sources("data.train", config.data.train) if is_held_out else held_out:
            others = read_problems(other, config.data, config.needs_answers, SCANNED_ROWS).problems
            notices += check_overlap(config, *((others, problems) if is_held_out else (problems, others)))
    except UserError as error:
        return [Notice(f"{source.given} was not compared with the config's own data: {error}", warning=True)]
    return notices


def _is_same(source: Source, other: Source) -> bool:
    if not source.files:
        return source.given == other.given
    return {file.resolve() for file in source.files} <= {file.resolve() for file in other.files}
