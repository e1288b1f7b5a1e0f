"""The `clear` mode: each site sends its trained model to the coordinator, which sees them all."""

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.arrays.layout import Layout
from simeon.arrays.screening import Unusable
from simeon.errors import RefusalError
from simeon.privacy.compression import Compressor
from simeon.privacy.protocol import TRAIN, AggregationProtocol, Train, apply_update, result_of_update
from simeon.privacy.settings import WHOLE
from simeon.transport.channel import Channel
from simeon.transport.messages import Message, Party, Store
from simeon.transport.payloads import expect
from simeon.types import NamedArrays

if TYPE_CHECKING:
    from simeon.privacy.identity import Identity


class Clear(AggregationProtocol):
    def _compressor(self, model: NamedArrays, round: int) -> Compressor | None:
        bits = self.session.privacy.bits
        return None if bits == WHOLE else Compressor(Layout.of(model).dimension, bits, round)

    def site(self, identity: "Identity | None", train: Train) -> Party:
        exposed = self.session.privacy.exposed

        def step(store: Store, message: Message) -> list[Message]:
            if message.kind != TRAIN:
                raise RefusalError("the pinned app has no such step")
            if (done := train(store, message)) is None:
                return []
            fields = {"examples": done.examples} if exposed else {}
            if compressor := self._compressor(message.tensors, message.round):
                return [message.reply(TRAIN, fields, compressor.compress(done.update))]
            return [
                message.reply(
                    TRAIN,
                    fields,
                    apply_update(message.tensors, done.update, done.counters if exposed else ()),
                )
            ]

        return step

    def collect(
        self, post: Channel, cohort: Sequence[str], model: NamedArrays, aggregator: Aggregator, store: Store
    ) -> Result:
        privacy, compressor = self.session.privacy, self._compressor(model, post.round)

        def read(reply: Message) -> tuple[NamedArrays, Any]:
            sent = reply.tensors
            if compressor:  # the rule then runs on just the vectors that are summed
                sent = apply_update(model, compressor.expand(expect(sent, compressor.shapes)))
            return sent, reply.fields.get("examples", 0)

        # Fresh noise on a repeated round is a second release, so sites must not take it for the first.
        fields = {"attempt": secrets.token_hex(8)} if privacy.level == "central" else {}
        replies = post.ask(TRAIN, dict.fromkeys(cohort, (fields, model)), read)
        models = {
            name: replies[name][0] if name in replies else Unusable(post.rejected[name]) for name in cohort
        }
        if privacy.level == "central":
            from simeon.privacy.dp.updates import central

            post.require(max(2, self.session.rule.quorum), replies, "replies")
            return result_of_update(model, central(self.session, models, model, store), {}, store)
        examples = {name: count for name, (_, count) in replies.items()} if privacy.exposed else None
        return aggregator.aggregate(models, base=model, examples=examples)
