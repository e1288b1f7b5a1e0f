"""Aggregation rules: small, pure maths over a Gram matrix or order statistics."""

from simeon.rules.averages import Mean, Median, TrimmedMean
from simeon.rules.base import Cohort, Plan, Ranked, Rule, Weighted
from simeon.rules.caf import CAF
from simeon.rules.chain import ARC, NNM, Chain
from simeon.rules.default import Simeon
from simeon.rules.geometric import CenteredClipping, GeometricMedian
from simeon.rules.gram import Gram
from simeon.rules.krum import Bulyan, Krum, MultiKrum
from simeon.rules.memory import Memory
from simeon.rules.paper import SimeonPaper

__all__ = [
    "ARC",
    "CAF",
    "NNM",
    "Bulyan",
    "CenteredClipping",
    "Chain",
    "Cohort",
    "GeometricMedian",
    "Gram",
    "Krum",
    "Mean",
    "Median",
    "Memory",
    "MultiKrum",
    "Plan",
    "Ranked",
    "Rule",
    "Simeon",
    "SimeonPaper",
    "TrimmedMean",
    "Weighted",
]
