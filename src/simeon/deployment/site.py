"""A site or a helper at work: it keeps a node connected, and answers the coordinator."""

import faulthandler
import logging
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from flwr.app import Error
from flwr.app import Message as FlowerMessage
from flwr.common.constant import ErrorCode

from simeon.deployment.app import AUTHORITY
from simeon.deployment.home import KEY, SiteConfig, pinned_app
from simeon.deployment.processes import Child, keep_local, started
from simeon.deployment.roles import SiteRole, role_of
from simeon.deployment.runtime import Runtime
from simeon.errors import RefusalError
from simeon.integrations.flower.grid import GRACE_SECONDS
from simeon.integrations.flower.transport import answer
from simeon.storage import occupied
from simeon.tasks.loading import unload_factories
from simeon.transport.durable import DurableParty
from simeon.transport.messages import Message

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_FIRST_PAUSE = 0.5  # seconds before connecting again, which double while no message comes
_LONGEST_PAUSE = 30.0
_REPLY_SECONDS = 5.0  # of the coordinator's deadline, kept for sending the reply
_REPLY_SHARE = 0.2  # of a short deadline, kept in place of that
_STUCK_SECONDS = 5.0  # past its time limit, after which a task is taken to hang in compiled code
_STDERR = 2


class Site:
    """The site or helper that has the folder `home`, with its pinned app."""

    def __init__(self, home: Path) -> None:
        """Raises a SimeonError if the party could never take part."""
        self.home = home
        self.app = pinned_app(home)
        self._start()

    def _start(self) -> None:
        self._role = role_of(self.home, self.app)
        terms = f"{self.app.fingerprint} {SiteConfig.read(self.home).data}"
        self._party = DurableParty(self._role, self.home / "state", terms)

    def _recover(self) -> None:
        """Load the task anew if it was interrupted.

        The coordinator chooses that moment, and could leave the task broken, or telling of the data.
        """
        if isinstance(self._role, SiteRole) and self._role.was_interrupted:
            unload_factories()
            self._start()

    def respond(self, envelope: FlowerMessage) -> FlowerMessage:
        """Return the reply to a message. An error's words stay in the log, since they may quote the data."""
        try:
            reply = answer(envelope, self.app.fingerprint, self._step)
        except Exception:
            _log.exception("cannot answer the coordinator")
            reason = "an error, which is in the site's own log"
            return FlowerMessage(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=envelope)
        if reply.has_error():
            _log.warning("refused: %s", reply.error.reason)
        return reply

    def respond_in_time(self, envelope: FlowerMessage) -> FlowerMessage:
        """Respond, and stop a task that hangs, so that the site is free for the next round.

        Signals stop it, so this works only in the main thread. They cannot end a call into compiled code,
        so the log then says where that hangs.
        """
        self._recover()
        if not isinstance(self._role, SiteRole):
            return self.respond(envelope)
        time_limit = self._role.set_deadline(_seconds_left(envelope))
        faulthandler.dump_traceback_later(time_limit + _STUCK_SECONDS, file=_STDERR)
        try:
            return self.respond(envelope)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def run(self, address: str | None = None) -> None:
        """Keep a SuperNode connected, to `address` or else the app's, and answer what it receives."""
        keep_local(self.home / "flower")
        connection = (
            "--superlink", address or self.app.enrolment.address,
            "--root-certificates", self.app.folder / AUTHORITY,
            "--auth-supernode-private-key", self.home / KEY,
        )  # fmt: skip
        log_file = self.home / "logs/supernode.log"
        pause = _FIRST_PAUSE
        with occupied(self.home):
            while True:
                with (
                    closing(Runtime(self.home)) as runtime,
                    started(log_file, "flower-supernode", *connection, *runtime.arguments) as node,
                ):
                    if self._serve(runtime, node):
                        pause = _FIRST_PAUSE
                # It stops when the SuperLink restarts, or does not know its key, or thinks it still online.
                _log.warning("reconnecting in %g s, after: %s", pause, node.log_tail())
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _serve(self, runtime: Runtime, node: Child) -> bool:
        """Answer messages until the SuperNode stops or fails, and return whether there were any."""
        has_answered = False
        try:
            while node.alive:
                token = runtime.acquire_client_task()
                if token:
                    runtime.reply(token, self.respond_in_time)
                    has_answered = True
                    self._recover()  # now, and not out of the next message's time
                time.sleep(_POLL_SECONDS)
        except Exception as error:  # Flower's parsers raise whatever the bytes lead them to
            _log.warning("cannot take or answer a message: %a", error)
        return has_answered

    def _step(self, message: Message) -> Sequence[Message]:
        _log.info("round %s: %.40a", message.round, message.kind)
        try:
            return self._party(message)
        except RefusalError as error:
            _log.warning("refused: %s", error)
            raise


def _seconds_left(envelope: FlowerMessage) -> float:
    """Return a little less than the time for which the coordinator still waits for the reply."""
    deadline = envelope.metadata.ttl - GRACE_SECONDS
    age = max(0.0, time.time() - envelope.metadata.created_at)
    return deadline - age - min(_REPLY_SECONDS, _REPLY_SHARE * deadline)
