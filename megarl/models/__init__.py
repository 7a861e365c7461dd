"""Describing a model and building it in Megatron.

`families/` reads a Hugging Face config.json into an `Architecture`, whose layers are made of the parts in `blocks/`.
The weight table, the Megatron model and the planner's estimates are all derived from that description.
"""
