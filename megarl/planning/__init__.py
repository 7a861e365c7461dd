"""The job, its parallel layout and placement, and its memory and FLOPs. Nothing here imports torch."""
