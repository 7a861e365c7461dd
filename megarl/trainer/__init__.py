"""The Megatron trainer that runs on every rank: batching, forward and backward passes, updates and checkpoints."""
