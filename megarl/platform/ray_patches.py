"""Runtime patches to Ray, each with its reason."""

from typing import Any


def disable_api_server(ray: Any) -> None:
    """Keep Ray from starting its API server process, which actors do not need.

    Even without a dashboard or usage statistics, that process queries cloud metadata endpoints.
    """
    ray._private.node.Node.start_api_server = lambda *_, **__: None


def start_only_what_actors_need(ray: Any) -> None:
    """Leave out the autoscaler, the log forwarder and the dashboard agent's modules, which a run's own Ray never uses.

    Together they take 3 s of processor time to start, and 150 MB.
    """
    ray._private.node.Node.start_monitor = ray._private.node.Node.start_log_monitor = lambda *_, **__: None
    ray._private.utils.get_dashboard_dependency_error = ImportError  # With any error, Ray starts its minimal agent.
