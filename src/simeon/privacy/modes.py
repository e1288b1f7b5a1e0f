"""Find the protocol of a privacy mode, for real parties or for simulated ones."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from simeon.extras import require
from simeon.privacy import soundness
from simeon.privacy.protocol import AggregationProtocol, Session
from simeon.privacy.settings import ENCLAVE

if TYPE_CHECKING:
    from simeon.privacy.identity import Identity


class _Implementation(NamedTuple):
    """Where a mode's class is. It is imported only when it is used, since it may need that extra."""

    module: str
    class_name: str
    extra: str


_PROTOCOLS = {
    "clear": _Implementation("simeon.privacy.clear", "Clear", "privacy"),
    "masked": _Implementation("simeon.privacy.masked.protocol", "Masked", "privacy"),
    "committee": _Implementation("simeon.privacy.committee.protocol", "Committee", "privacy"),
    "homomorphic": _Implementation("simeon.privacy.homomorphic.protocol", "Homomorphic", "he"),
    "enclave": _Implementation("simeon.privacy.enclave.protocol", "Enclave", "privacy"),
}


def protocol_of(session: Session) -> AggregationProtocol:
    """Return the protocol of the session's mode.

    Raises a SettingError if the session's settings are unsound together, and a SimeonError if the mode
    needs an extra that is not installed.
    """
    soundness.check(session.privacy, session.rule, session.cohort, bool(session.sizes))
    implementation = _PROTOCOLS[session.privacy.mode]
    module = require(implementation.module, implementation.extra)
    protocol: AggregationProtocol = getattr(module, implementation.class_name)(session)
    return protocol


def simulated_protocol(
    session: Session, sites: Iterable[str]
) -> tuple[AggregationProtocol, dict[str, "Identity"]]:
    """Return a protocol for a rehearsal or a simulation, and the identity of each site and helper.

    The keys are no secret, and an enclave is simulated. The clear mode has no identities.
    """
    if not session.privacy.hides_updates:
        return protocol_of(session), {}
    identity_class = require("simeon.privacy.identity", "privacy").Identity
    identities = {name: identity_class(name, name.encode()) for name in [*sites, *session.privacy.helpers]}
    session = replace(session, keys={name: identity.public for name, identity in identities.items()})
    if ENCLAVE in session.privacy.helpers:
        from simeon.privacy.enclave.simulated import SimulatedPlatform

        session = replace(session, platform=SimulatedPlatform())
    return protocol_of(session), identities
