"""The run's folder, metrics, logs and terminal."""
