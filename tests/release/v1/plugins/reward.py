"""Reward files for solutions and for RISE's critiques. A checksum gives varied, repeatable rewards."""

import zlib

REWARDS = (1.0, -0.5, 0.0, -1.0)


def reward_func(data_source, solution_str, ground_truth, extra_info, salt=""):
    text = f"{salt}|{data_source}|{solution_str}|{ground_truth}|{extra_info['level']}"
    reward = REWARDS[zlib.crc32(text.encode()) % 4]
    return {"score": reward, "correct": reward >= 0, "characters": len(solution_str)}


def ver_reward_func(data_source, solution_str, ground_truth, extra_info, levels=2):
    return zlib.crc32(f"{solution_str}|{ground_truth}".encode()) % levels / (levels - 1)
