"""The resource limits, child processes and stop signals of the running process."""
