"""A site or a helper at work: it keeps a node connected, and answers the coordinator."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from flwr.app import Error
from flwr.app import Message as Envelope
from flwr.common.constant import ErrorCode

from simeon.deployment.app import AUTHORITY
from simeon.deployment.home import KEY, pinned
from simeon.deployment.processes import keep_local, started
from simeon.deployment.roles import role_of
from simeon.deployment.runtime import Runtime
from simeon.errors import RefusalError
from simeon.integrations.flower.transport import answer
from simeon.storage import occupied
from simeon.transport.durable import DurableParty
from simeon.transport.messages import Message

_log = logging.getLogger(__name__)


class Site:
    def __init__(self, home: Path) -> None:
        self.home, self.app = home, pinned(home)
        self._party = DurableParty(role_of(home, self.app), home / "state")

    def respond(self, envelope: Envelope) -> Envelope:
        try:
            reply = answer(envelope, self.app.fingerprint, self._step)
        except Exception:
            _log.exception("cannot answer the coordinator")
            reason = "an error, which is in the site's own log"
            return Envelope(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=envelope)
        if reply.has_error():
            _log.warning("refused: %s", reply.error.reason)
        return reply

    def _step(self, message: Message) -> Sequence[Message]:
        _log.info("round %s: %.40a", message.round, message.kind)
        try:
            return self._party(message)
        except RefusalError as error:
            _log.warning("refused: %s", error)
            raise

    def run(self, address: str | None = None) -> None:
        """Keep a SuperNode connected, and answer what it receives."""
        home, pause = self.home, 0.5
        keep_local(home / "flower")
        connection = (
            "--superlink", address or self.app.members.address,
            "--root-certificates", self.app.folder / AUTHORITY,
            "--auth-supernode-private-key", home / KEY,
        )  # fmt: skip
        with occupied(home):
            while True:
                with (
                    closing(Runtime(home)) as runtime,
                    started(
                        home / "logs/supernode.log", "flower-supernode", *connection, *runtime.arguments
                    ) as node,
                ):
                    try:
                        while node.alive:
                            if token := runtime.acquire_client_task():
                                runtime.reply(token, self.respond)
                                pause = 0.5
                            time.sleep(0.2)
                    except Exception as error:  # Flower's parsers raise whatever the bytes lead them to
                        _log.warning("cannot take or answer a message: %a", error)
                # It stops when the SuperLink restarts, or does not know its key, or thinks it still online.
                _log.warning("reconnecting in %g s, after: %s", pause, node.last_words())
                time.sleep(pause)
                pause = min(2 * pause, 30)
