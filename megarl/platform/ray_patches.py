"""Runtime patches to Ray, each with its reason."""

from typing import Any


def disable_api_server(ray: Any) -> None:
    """Keep Ray from starting its API server process, which actors do not need.

    Even without a dashboard or usage statistics, that process queries cloud metadata endpoints.
    """
    ray._private.node.Node.start_api_server = lambda *_, **__: None
