"""The [privacy] table of an experiment. docs/privacy.md explains each key."""

from typing import Annotated, Literal

from pydantic import Field

from simeon.settings import Settings

Mode = Literal["clear", "masked", "committee", "homomorphic", "enclave"]
LEAST_NORM = 1e-12
MOST_NORM = 1e12
Norm = Annotated[float, Field(ge=LEAST_NORM, le=MOST_NORM)]
COMMITTEE_NORM = 2**24  # the length, in whole numbers, of an update that is as long as the clip norm
WHOLE = 32  # bits a value, uncompressed
KEY_HOLDER, ENCLAVE = "key-holder", "enclave"


class Budget(Settings):
    """How much a site lets out in all: (ε, δ)-differential privacy at that level."""

    level: Literal["record", "local", "central", "distributed", "label"] = "record"
    epsilon: float = Field(ge=0.01, le=100)
    delta: float = Field(1e-5, ge=1e-12, le=0.01)


class Noise(Budget):
    """A budget to spend over a run. `clip` bounds one record's gradient or, at client level, one update."""

    clip: Norm = 1.0

    @property
    def by_client(self) -> bool:
        return self.level in ("local", "central", "distributed")


class Privacy(Settings):
    mode: Mode = "clear"
    dp: Noise | None = None
    bits: int = Field(WHOLE, ge=2, le=WHOLE)
    clip: Norm | None = None
    colluders: int | None = Field(None, ge=0)
    holders: int = Field(4, ge=3, le=7)
    tolerate: int = Field(1, ge=1, le=3)
    share_metrics: bool = False

    @property
    def helpers(self) -> list[str]:
        """The parties that are not sites, and have keys of their own."""
        holders = [f"holder-{number}" for number in range(1, self.holders + 1)]
        return {"committee": holders, "homomorphic": [KEY_HOLDER], "enclave": [ENCLAVE]}.get(self.mode, [])

    @property
    def level(self) -> str | None:
        return self.dp.level if self.dp else None

    @property
    def exposed(self) -> bool:
        """Whether the coordinator sees updates as trained, so that hiding counts would gain nothing."""
        return self.mode == "clear" and self.dp is None

    @property
    def readable(self) -> bool:
        """Whether a site's reply is a model."""
        return self.mode == "clear" and self.bits == WHOLE

    @property
    def tells_metrics(self) -> bool:
        return self.exposed or self.share_metrics

    @property
    def weighs(self) -> bool:
        """Whether a helper runs the rule on hidden updates, so that colluders could steer their weights."""
        return self.mode in ("committee", "enclave")

    def colluding(self, cohort: int) -> int:
        """How many of a round's sites may side with the coordinator.

        Unless it is set, that is the most under a third where a helper weighs updates, and else a tenth.
        """
        if self.colluders is not None:
            return self.colluders
        return (cohort - 1) // 3 if self.weighs else -(-cohort // 10)

    def honest(self, cohort: int) -> int:
        """The fewest honest updates in a release, whomever the coordinator drops."""
        if self.weighs:
            return 3 if cohort >= 7 else 2
        return self.quorum(cohort) - self.colluding(cohort)

    def comparable(self, cohort: int) -> int:
        """How many updates a helper must give comparable weight: the colluders may all be among them."""
        return self.colluding(cohort) + self.honest(cohort)

    def quorum(self, cohort: int) -> int:
        """The fewest updates that a hidden sum may have.

        Under `masked`, any two such sets of sites share an honest one. Elsewhere a helper releases once.
        """
        if self.mode == "masked":
            return max(3, (cohort + self.colluding(cohort)) // 2 + 1)
        return max(3, cohort // 2 + 1, self.comparable(cohort) if self.weighs else 0)
