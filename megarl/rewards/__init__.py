"""Rewards, which score a response against its problem.

`scorer.py` is the entry point. It returns the LLM judge, or a pool of `processes/` that run either a reward from
`built_in.py` or a user's function loaded by `files.py`. `terms.py` adds up several of these.
"""
