"""Producing rollouts: the coordinator, the engines and saved rollouts."""
