"""Each mode's protocol, and parties that play it in one process."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from simeon.extras import require
from simeon.privacy import soundness
from simeon.privacy.protocol import AggregationProtocol, Session

if TYPE_CHECKING:
    from simeon.privacy.identity import Identity


def protocol_of(session: Session) -> AggregationProtocol:
    mode = session.privacy.mode
    soundness.check(session.privacy, session.rule, session.cohort, bool(session.sizes))
    module = require(f"simeon.privacy.{mode}", "he" if mode == "homomorphic" else "privacy")
    protocol: AggregationProtocol = getattr(module, mode.capitalize())(session)
    return protocol


def simulated_protocol(
    session: Session, sites: Iterable[str]
) -> tuple[AggregationProtocol, dict[str, "Identity"]]:
    """For a rehearsal or a simulation: with keys that are no secret, and a simulated enclave."""
    if session.privacy.mode == "clear":
        return protocol_of(session), {}
    make = require("simeon.privacy.identity", "privacy").Identity
    identities = {name: make(name, name.encode()) for name in [*sites, *session.privacy.helpers]}
    session = replace(session, keys={name: identity.public for name, identity in identities.items()})
    if session.privacy.mode == "enclave":
        from simeon.privacy.enclave.simulated import SimulatedPlatform

        session = replace(session, platform=SimulatedPlatform())
    return protocol_of(session), identities
