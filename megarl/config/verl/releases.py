"""The releases of verl whose defaults are known, and the choice of one for a script.

The same overrides mean different runs in different releases, because the defaults changed.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from megarl.config.verl.keys import ACPO_KEYS, ACTOR, CORRECTION, RISE_KEYS, ROLLOUT


class Release(NamedTuple):
    """What a release does differently from the defaults in `KEYS`.

    Attributes:
        name: Its version, as `--verl-version` takes it.
        defaults: The values that state its behaviour, also where it has no such key.
        value_loss_scale: The factor of the critic's squared error.
    """

    name: str
    defaults: dict[str, Any]
    value_loss_scale: float


V0_2 = Release(
    "0.2",
    {
        "data.filter_overlong_prompts": True,
        "algorithm.use_kl_in_reward": True,
        f"{ACTOR}entropy_coeff": 0.001,
        f"{ACTOR}clip_ratio_low": None,
        f"{ACTOR}clip_ratio_high": None,
        f"{ACTOR}clip_ratio_c": None,
    },
    value_loss_scale=0.5,
)
V0_4 = Release("0.4", {}, value_loss_scale=1.0)
V0_9 = Release("0.9", {}, value_loss_scale=0.5)
RELEASES = {release.name: release for release in (V0_2, V0_4, V0_9)}

# RISE has a branch on 0.2 and one on 0.4. Only the first has these keys, and it has none that start as the next do.
_RISE_ON_0_2 = ("reward_model.reward_func_path", "reward_model.ver_reward_func_path", "trainer.save_rollout")
_AFTER_0_2 = (
    "algorithm.use_kl_in_reward", "data.filter_overlong_prompts", "data.truncation", "data.qwen3_thinking",
    f"{ACTOR}clip_ratio_", f"{ACTOR}loss_agg_mode", f"{ROLLOUT}val_kwargs.", CORRECTION, "reward.", "custom_",
)  # fmt: skip


def likely_release(keys: Collection[str]) -> tuple[Release, str | None]:
    """Return the release that a script with these keys was written for, and the fork's key that shows it, if any."""
    if not any(key.startswith(_AFTER_0_2) for key in keys):
        for key in _RISE_ON_0_2:
            if key in keys:
                return V0_2, key
    fork_key = next((key for key in RISE_KEYS | ACPO_KEYS if key in keys), None)
    return (V0_4, fork_key) if fork_key else (V0_9, None)
