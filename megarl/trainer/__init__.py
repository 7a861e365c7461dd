"""What every Megatron rank does: packing, passes, updates, checkpoints and the weight push."""
