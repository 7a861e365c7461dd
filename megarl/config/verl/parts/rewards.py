"""The reward function, DAPO's length penalty, and RISE's critiques."""

from megarl.config.verl.data_files import as_list, data_sources
from megarl.config.verl.draft import Draft
from megarl.config.verl.keys import OVERLONG, REWARD_FILE
from megarl.config.verl.releases import V0_2
from megarl.config.verl.script import Script

# Without a reward file, verl chooses a scorer by each row's data_source.
_CODE_SOURCES = {"codecontests", "apps", "codeforces", "taco"}
_SIGNED_SOURCES = {"math_dapo", "math", "math_dapo_reasoning"}  # These and `aime*` give -1 for a wrong answer.
_OWN_FILE = f"give {REWARD_FILE}path"


def translate(script: Script, draft: Draft) -> None:
    _length_penalty(script, draft)
    if script[f"{REWARD_FILE}path"]:
        _reward_file(script, draft, REWARD_FILE, "reward.path", "reward.function", "reward.kwargs")
    elif script["reward_model.reward_func_path"]:
        draft.copy("reward.path", "reward_model.reward_func_path")
    elif draft["algorithm.name"] != "rise":
        _built_in_reward(script, draft)
    if draft["reward.path"] and script.release is V0_2:
        draft.set("reward.special_tokens", True)
    if draft["algorithm.name"] == "rise":
        _critiques(script, draft)


def _reward_file(script: Script, draft: Draft, prefix: str, path: str, function: str, kwargs: str) -> None:
    location = script[f"{prefix}path"].removeprefix("file://")
    if location.startswith("pkg://"):
        location = location.removeprefix("pkg://").replace("/", ".")
    draft.set(path, location, f"{prefix}path")
    draft.copy(function, f"{prefix}name")
    draft.copy(kwargs, f"{prefix}reward_kwargs")


def _length_penalty(script: Script, draft: Draft) -> None:
    manager, switch, limit = "reward.reward_manager.name", f"{OVERLONG}enable", "reward.reward_kwargs.max_resp_len"
    if script[manager] not in ("naive", "prime", "dapo"):
        draft.refuse(manager, "megarl calls a reward function on each response, as naive, prime and dapo do")
    if script[switch] and script[manager] != "dapo":
        draft.warn(f"{script.show(switch)} has no effect in verl, since the reward manager is not dapo.")
    elif script[switch]:
        if not script[f"{OVERLONG}len"]:
            draft.refuse(switch, f"it needs {OVERLONG}len")
        if script[limit] not in (None, draft["rollout.max_new_tokens"]):
            draft.refuse(limit, f"megarl's penalty ends at the longest response, {draft['rollout.max_new_tokens']}")
        draft.set("reward.overlong_buffer", script[f"{OVERLONG}len"], f"{OVERLONG}len", switch)
        draft.copy("reward.overlong_penalty", f"{OVERLONG}penalty_factor")
    metric = "algorithm.filter_groups.metric"
    is_unshaped = script[metric] in ("acc", "score")
    is_reward = script[metric] in ("reward", "seq_reward", "seq_final_reward")
    if draft["rollout.dynamic_rounds"] and not (is_unshaped or (is_reward and not draft["reward.overlong_buffer"])):
        draft.refuse(metric, "megarl compares a group's rewards before any length penalty, as the metric score does")


def _built_in_reward(script: Script, draft: Draft) -> None:
    """Choose the built-in reward that stands for verl's scorers of the training files."""
    draft.set("reward.reasoning_markers", "none")  # verl's scorers do not set the reasoning aside.
    sources = data_sources(as_list(script["data.train_files"]))
    if not sources:
        draft.warn(
            "verl chooses a scorer by data_source, and none could be read from the training files. reward.name=math "
            "gives 1 or 0 for a mathematical answer. If the data is not mathematics, or verl's scorer gives -1 as "
            "that of math_dapo does, translate again where the files are."
        )
        return
    names = ", ".join(sorted(sources))
    questions = {source for source in sources if source.startswith("searchR1_")}
    signed = {source for source in sources if source in _SIGNED_SOURCES or source.startswith("aime")}
    if sources & _CODE_SOURCES or (questions and questions != sources):
        draft.refuse("data.train_files", f"verl's scorers for {names} are not translated, so {_OWN_FILE}")
        return
    reward = "exact_match" if questions else "math"
    draft.set("reward.name", reward)
    draft.warn(f"reward.name={reward} replaces verl's scorer for {names}. It gives 1 or 0, by its own rules.")
    if signed:
        _rescale_signed_rewards(draft, is_mixed=signed != sources)


def _rescale_signed_rewards(draft: Draft, is_mixed: bool) -> None:
    """Keep the advantages of rewards of 1 and -1. Dividing by a group's standard deviation cancels their scale."""
    has_penalty = draft["reward.overlong_buffer"]
    if draft["algorithm.std"] != "sample" or (has_penalty and is_mixed):
        draft.refuse(
            "data.train_files",
            f"verl scores a wrong answer here as -1 and megarl as 0, which changes these advantages, so {_OWN_FILE}",
        )
    elif has_penalty:
        penalty = draft.settings["reward.overlong_penalty"]
        draft.set("reward.overlong_penalty", penalty.value / 2, *penalty.sources, "data.train_files")
        draft.warn("reward.overlong_penalty is halved, since verl's rewards here are 1 and -1. Advantages are equal.")


def _critiques(script: Script, draft: Draft) -> None:
    draft.copy("rise.critique", "trainer.online_critique")
    draft.copy("rise.template", "trainer.critique_prompt_idx")
    draft.copy_if_given("rise.critiques", "data.critique_batch_size")
    if script["trainer.online_critique"] and script["data.critique_batch_size"] is None:
        draft.refuse("trainer.online_critique", "it needs data.critique_batch_size")
    if script["custom_ver_reward_function.path"]:
        keys = ("rise.reward_path", "rise.reward_function", "rise.reward_kwargs")
        _reward_file(script, draft, "custom_ver_reward_function.", *keys)
    elif script["reward_model.reward_func_path"]:  # RISE ignores the second file without the first.
        draft.copy_if_given("rise.reward_path", "reward_model.ver_reward_func_path")
