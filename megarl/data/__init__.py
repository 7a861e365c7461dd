"""Reads data files into problems, turns problems into prompts' token ids, and orders them for training.

A record is one row of a data file. A record's place is the text that locates it in a message: `a.jsonl, line 3`.
"""
