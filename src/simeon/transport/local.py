"""Deliver messages to parties that are played in this process."""

from collections.abc import Callable, Sequence
from functools import partial

from simeon.transport.messages import Message, Party, Store, respond


class LocalTransport:
    """The transport of simulations, rehearsals and tests.

    `party_of` gives the step of the party with a name. `store_of` gives its store; by default each
    name has one of its own in `stores`.
    """

    def __init__(
        self, party_of: Callable[[str], Party], store_of: Callable[[str], Store] | None = None
    ) -> None:
        self.stores: dict[str, Store] = {}
        self._party_of = party_of
        self._store_of = store_of or (lambda name: self.stores.setdefault(name, {}))

    def deliver(self, message: Message) -> list[Message]:
        """Hand one message to its recipient, and return the answers or the refusal."""
        party = self._party_of(message.recipient)
        store = self._store_of(message.recipient)
        return respond(partial(party, store), message)

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Deliver the messages in turn, and return all the answers."""
        return [answer for message in messages for answer in self.deliver(message)]
