"""Runs reward functions in subprocesses, so that one that hangs or crashes can be killed and replaced.

In the parent, `pool.py` keeps the processes running, `process.py` starts and stops one, and `dispatch.py` sends it
requests. In the child, `main.py` sets the process up and `worker.py` calls the reward. `messages.py` is the protocol.
"""
