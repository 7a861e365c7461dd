"""Write the data of sft_checks_cpu and rise_checks_cpu to examples/data: python tools/write_differences.py"""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "examples" / "data"
SOLUTIONS, CRITIQUES = 128, 64  # In the warm start.
MISTAKES = (-3, -2, -1, 1, 2, 3, -10, 10)

type Pair = tuple[int, int]  # A difference, and the number that was subtracted.
type Record = dict[str, str]


def problem(difference: int, subtracted: int) -> Record:
    return {"prompt": f"{difference + subtracted} - {subtracted}", "answer": str(difference)}


def warm_start(pairs: list[Pair]) -> list[Record]:
    """Return right answers, and then critiques whose arithmetic is right but whose ratings say nothing.

    Every second critique is of a right answer. Half of either kind are rated 1, and half 0.
    """
    solved = [problem(*pair) for pair in pairs[:SOLUTIONS]]
    records = [{"prompt": f"Q: {each['prompt']} =", "response": f" {each['answer']}"} for each in solved]
    generator = random.Random(1)
    for number, (difference, subtracted) in enumerate(pairs[SOLUTIONS : SOLUTIONS + CRITIQUES]):
        claimed = difference if number % 2 else difference + generator.choice(MISTAKES)
        start, back = difference + subtracted, claimed + subtracted
        check = f"{claimed} + {subtracted} = {back}, {back} - {start} = {back - start}"
        prompt = f"Q: {start} - {subtracted} = {claimed}?"
        records.append({"prompt": prompt, "response": f"\n{check} \\boxed{{{number // 2 % 2}}}"})
    return records


def files() -> dict[str, list[Record]]:
    """Return each file's records, by its name."""
    pairs = [(difference, subtracted) for difference in range(1, 101) for subtracted in range(1, 9)]
    random.Random(0).shuffle(pairs)
    splits = {"test": pairs[:300], "dev": pairs[300:400], "train": pairs[400:]}
    records = {name: [problem(*pair) for pair in members] for name, members in splits.items()}
    records["warm_start"] = warm_start(splits["train"])
    return {f"differences_{name}.jsonl": members for name, members in records.items()}


if __name__ == "__main__":
    for name, records in files().items():
        (FOLDER / name).write_text("".join(json.dumps(record) + "\n" for record in records))
