"""The rehearsal, which runs ranks of the GPU trainer on fake CUDA tensors. docs/memory.md describes it."""
