"""Take work from a SuperLink or a SuperNode and do it in this process, in place of Flower's SuperExec.

A SuperExec would start a process for each message, and run whatever code the coordinator ships.

Flower has no stable interface for this. All of its private names that only a deployment needs are used
here and nowhere else; those that the strategies need are in `simeon.integrations.flower.internals`.
"""

import hashlib
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SubStatus
from flwr.common.serde import context_from_proto, run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    PullTaskInputResponse,
    SendTaskHeartbeatRequest,
)
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import push_message, push_task_output

from simeon.deployment.processes import LOOPBACK, free_port
from simeon.storage import write_secret

_SECRET_BYTES = 32
_POLL_SECONDS = 0.05
_MAX_TRIES = 2  # for each call to the SuperLink


class Control:
    """The Control API of a SuperLink, which registers nodes and starts runs."""

    def __init__(self, address: str, authority: bytes) -> None:
        """Connect over TLS to `address`, whose certificate `authority` must have signed."""
        self.client = ControlHttpClient.from_server_address(address, False, authority, [])

    def close(self) -> None:
        """Close the connection."""
        self.client.close()

    def register_node(self, public_key: bytes) -> None:
        """Allow the node that holds this key to connect."""
        self.client.RegisterNode(RegisterNodeRequest(public_key=public_key))

    def start_run(self, files: dict[str, bytes]) -> None:
        """Bundle these files as a Flower app, and start a run of it."""
        bundle = build_fab_from_files(files)[0]
        fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        self.client.StartRun(StartRunRequest(fab=fab))


class Runtime:
    """The Runtime API of a SuperLink or a SuperNode, which the caller starts with `arguments`.

    A *task* here is Flower's unit of work: a whole run for a ServerApp, or one message for a ClientApp.
    """

    def __init__(self, folder: Path, authority: bytes | None = None) -> None:
        """Choose a port on loopback, and write the API's secret to `folder`. `authority` turns TLS on."""
        port = free_port()
        # Without the secret, other users of this host could take the work.
        secret = secrets.token_bytes(_SECRET_BYTES)
        secret_file = folder / "runtime.secret"
        write_secret(secret_file, secret)
        self.address = f"{LOOPBACK}:{port}"
        self.arguments = (
            "--isolation", "process",
            "--host", LOOPBACK,
            "--port", port,
            "--superexec-auth-secret-file", secret_file,
        )  # fmt: skip
        self._authority = authority
        methods = frozenset({"/flwr.proto.Runtime/AcquireTask"})
        authentication = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods)
        self._task_queue = self._connect(authentication)

    def close(self) -> None:
        """Close the connection."""
        self._task_queue.close()

    def acquire_server_task(self) -> str | None:
        """Return the token for `grid`, if the SuperLink is up and a run is waiting."""
        return self._acquire(TaskType.SERVER_APP)

    def acquire_client_task(self) -> str | None:
        """Return the token for `reply`, if the SuperNode is up and a message is waiting."""
        return self._acquire(TaskType.CLIENT_APP)

    @contextmanager
    def grid(self, token: str) -> Iterator[Grid]:
        """Act as the ServerApp of a run, and yield its grid."""
        grid = HttpGrid(self.address, root_certificates=self._authority, token=token)
        grid._retry_invoker.max_tries = _MAX_TRIES  # it would wait for ever for a SuperLink that has died
        with self._open_task(token) as (_, task), closing(grid):
            grid.set_run(run_from_proto(task.run))
            yield grid

    def reply(self, token: str, respond: Callable[[Message], Message]) -> None:
        """Act as the ClientApp for one message, and send back what `respond` returns for it."""
        with self._open_task(token) as (client, task):
            message = _pull_message(client, task)
            push_message(client, respond(message), context_from_proto(task.context))

    def _connect(
        self, interceptor: RuntimeTokenHttpInterceptor | SuperExecAuthHttpInterceptor
    ) -> RuntimeHttpClient:
        insecure = not self._authority
        return RuntimeHttpClient.from_server_address(self.address, insecure, self._authority, [interceptor])

    def _acquire(self, task_type: TaskType) -> str | None:
        try:
            response = self._task_queue.AcquireTask(AcquireTaskRequest(supported_task_types=[task_type]))
        except httpx.TransportError:
            return None
        return response.token or None

    @contextmanager
    def _open_task(self, token: str) -> Iterator[tuple[RuntimeHttpClient, PullTaskInputResponse]]:
        """Keep a task alive during the block, and report it as completed unless the block raises."""

        def send_heartbeat() -> bool:
            with suppress(httpx.HTTPError):  # the work itself will find out
                client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
            return True

        with closing(self._connect(RuntimeTokenHttpInterceptor(token))) as client:
            task = client.PullTaskInput(PullTaskInputRequest())
            TaskIdentity.task_id = task.task_id
            TaskIdentity.run_id = task.run.run_id
            TaskIdentity.node_id = task.context.node_id
            heartbeat = HeartbeatSender(send_heartbeat)
            heartbeat.start()
            try:
                yield client, task
            finally:
                heartbeat.stop()
            push_task_output(client, context_from_proto(task.context), SubStatus.COMPLETED, "")


def _pull_message(client: RuntimeHttpClient, task: PullTaskInputResponse) -> Message:
    """Download the message of a ClientApp's task."""
    while True:
        trees = client.PullMessages(PullAppMessagesRequest()).message_object_trees
        if trees:
            break
        # A SuperNode offers the task a moment before it has stored the message.
        time.sleep(_POLL_SECONDS)
    node = Node(node_id=task.context.node_id)
    message = pull_and_inflate_object_from_tree(
        trees[0],
        make_pull_object_fn_protobuf(client.PullObject, node, task.run.run_id),
        make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, node, task.run.run_id),
        return_type=Message,
        initial_backoff=_POLL_SECONDS,
    )
    vars(message.metadata)["_message_id"] = trees[0].object_id
    return message
