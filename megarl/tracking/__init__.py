"""What a run records and shows: its folder, metrics, logs, terminal output and HTML report."""
