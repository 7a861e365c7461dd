"""What differs between CPUs and GPUs, and every runtime patch to a dependency: one `*_patches.py` for each library."""
