"""Runtime patches to Ray, each with its reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


def disable_api_server(ray: Any) -> None:
    """Keep Ray from starting its API server process, which actors do not need.

    Even without a dashboard or usage statistics, that process queries cloud metadata endpoints.
    """
    ray._private.node.Node.start_api_server = lambda *_, **__: None


@contextmanager
def starting_only_what_actors_need(ray: Any) -> Iterator[None]:
    """Leave the autoscaler, the log forwarder and the dashboard agent's modules out of a Ray that starts in the block.

    A run's own Ray never uses them, and each is a Python process that competes with the ranks while they start.
    """
    with (
        mock.patch.multiple(ray._private.node.Node, start_monitor=mock.DEFAULT, start_log_monitor=mock.DEFAULT),
        # With any error here, Ray starts its minimal agent.
        mock.patch.object(ray._private.utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield
