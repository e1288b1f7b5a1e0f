"""The ServerApp and ClientApp that the app's pyproject.toml names, for Flower's own SuperExec.

Each finds its folder under the key `folder`: the ServerApp in the run's configuration, and the ClientApp in
the node's.
"""

from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from simeon.deployment.operator import Federation
from simeon.deployment.site import Site

server = ServerApp()
client = ClientApp()


@server.main()
def _coordinate(grid: Grid, context: Context) -> None:
    Federation(Path(str(context.run_config["folder"]))).coordinate(grid)


@client.query("step")
def _respond(message: Message, context: Context) -> Message:
    try:
        site = Site(Path(str(context.node_config["folder"])))
    except Exception as error:  # Flower would send its words, which may quote the data, to the coordinator
        raise RuntimeError("the site cannot start; see its own log") from error
    return site.respond(message)
