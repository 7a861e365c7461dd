"""Saved rollouts. `records.py` says what is stored of a row, and `jsonl.py` and `parquet.py` are the two formats.

Each worker writes the groups that it played to a part of its own (`rollout/saving.py`). A replay divides the reading
among the ranks (`rollout/sources/replay.py`).
"""
