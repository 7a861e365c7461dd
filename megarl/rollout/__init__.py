"""Producing the rows that each step trains on.

The loop reads from a source in `sources/`. The live source samples through two kinds of Ray actor:

    trainer rank                  coordinator (one)               worker (one per engine)
    sources/live.py  ---------->  coordinator.py  ------------->  worker.py
                                    step_sampler.py                 playing.py, group_sampler.py: its load
                                    mixture.py: the next prompts    task_runner.py: environment and reward
                                    dispatch.py: which server       summaries.py: what is sent back
                                    partial_rollouts.py             saving.py: its part of a saved rollout
    engine_pool.py  ----------->  coordinator.py  ------------->  worker.py  --->  megarl.engines

A worker puts each finished group in Ray's object store. The coordinator joins their metadata into one index
(`group_metadata.py`), and each rank then fetches only the groups that it trains on.
"""
