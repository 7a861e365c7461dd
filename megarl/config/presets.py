"""What each `algorithm.name` changes in the defaults. A file or an override can change it again."""

from typing import Any

_DAPO = {"clip_high": 0.3, "dual_clip": 3.0}
_PPO = {"advantage": "gae", "aggregation": "token-mean"}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "grpo": {},
    "dapo": {"algorithm": _DAPO},
    "acpo": {"algorithm": _DAPO | {"objective": "acpo"}},
    "cispo": {"algorithm": _DAPO | {"objective": "cispo"}},
    "ar_lopti": {"algorithm": _DAPO | {"objective": "ar_lopti", "clip_high": 0.24}},
    "entropy_top": {"algorithm": _DAPO | {"objective": "entropy_top", "entropy_ratio": 0.2}},
    "entropy_bottom": {"algorithm": _DAPO | {"objective": "entropy_bottom", "entropy_ratio": 0.8}},
    "ppo": {"algorithm": _PPO},
    "rise": {"algorithm": _PPO, "rollout": {"environment": "rise"}, "reward": {"name": "rise"}},
}
