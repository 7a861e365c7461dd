"""The built-in critique prompts, which `rise.template` picks by number. None of them shows the reference answer."""

_WORK = "<problem>\n{question}\n</problem>\n\n<attempt>\n{solution}\n</attempt>"
_SCALE = (
    "The ratings are:\n"
    "1. \\boxed{1} when the attempt boxes a final answer and that answer is right.\n"
    "2. \\boxed{-0.5} when it boxes a final answer that is wrong.\n"
    "3. \\boxed{-1} when it boxes no final answer."
)
_SCALE_IN_PROSE = (
    "An attempt whose boxed final answer is right earns \\boxed{1}, one whose boxed final answer is wrong earns "
    "\\boxed{-0.5}, and one that boxes no final answer earns \\boxed{-1}."
)
_STEPWISE = f"Check this attempt at a problem one step at a time, and rate it.\n\n{_WORK}\n\n"
_SCALE_FIRST = f"You will rate an attempt at a problem. {_SCALE}\n\n{_WORK}\n\n"

TEMPLATES = (
    f"{_SCALE_FIRST}Weigh the attempt in a few sentences, and finish with its boxed rating.",
    f"{_STEPWISE}{_SCALE}",
    f"{_STEPWISE}{_SCALE_IN_PROSE}",
    f"{_SCALE_FIRST}Search every line of the attempt for mistakes, and finish with its boxed rating.",
)
