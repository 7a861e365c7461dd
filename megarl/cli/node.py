"""`megarl node`: running one node of a Ray cluster."""

import os
import socket
from typing import Annotated

import typer

from megarl.core.errors import UserError
from megarl.core.system.network import is_loopback
from megarl.launch.devices import own_address


def node(
    head: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The head node's address.", show_default=False)],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]", help="A command to run once the node is up. The node stops when it ends."
        ),
    ] = None,
    is_head: Annotated[bool, typer.Option("--head", help="Make this node the cluster's head.")] = False,
    interface: Annotated[str | None, typer.Option(help="The network interface between the nodes, such as ib0.")] = None,
) -> None:
    """Run one node of a Ray cluster.

    A run joins the cluster with cluster.address. Every node and the run need the same secret token in RAY_AUTH_TOKEN.
    """
    from megarl.launch.node import run_node

    host, _, port = head.rpartition(":")
    if not host or not port.isdigit():
        raise UserError(f"The head's address must have the form HOST:PORT, not {head}.")
    if not os.environ.get("RAY_AUTH_TOKEN"):
        raise UserError(
            "Without a token, anyone who can reach Ray can run code. "
            "Export RAY_AUTH_MODE=token and a random RAY_AUTH_TOKEN."
        )
    os.environ["RAY_AUTH_MODE"] = "token"
    address = own_address(interface, host)
    if interface is None and is_loopback(address) and not is_loopback(host):
        raise UserError(
            f"On this machine {host} is {socket.gethostbyname(host)}, which other nodes cannot reach. Give the head's "
            "IP address, or name the network between the nodes with --interface and cluster.interface."
        )
    role = ["--head", f"--port={port}", "--include-dashboard=false"] if is_head else [f"--address={head}"]
    raise typer.Exit(run_node([*role, f"--node-ip-address={address}", "--num-cpus=1"], head, command or []))
