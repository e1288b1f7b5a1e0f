"""The main metric of a run, and whether more or less of it is better."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from simeon.errors import SettingError
from simeon.federation.metrics import SPREADS

PUBLIC = "public"
"""The word before the name of a metric that a real coordinator measured on public examples."""
_LOWER_IS_BETTER = re.compile("loss|error|mse|rmse|mae|mape|nll|perplexity|ppl|brier|wer|deviance")
_HIGHER_IS_BETTER = re.compile("acc|accuracy|auc|auroc|auprc|f1|dice|iou|r2|concordance|c index|cindex|bleu")
_REVERSING = re.compile("neg|negative|minus|gap|drop|diff|difference|reduction|improvement")


@dataclass(frozen=True)
class Goal:
    """A metric's name and direction."""

    metric: str
    maximize: bool

    @classmethod
    def declared(cls, maximize: str | None, minimize: str | None) -> "Goal | None":
        """Return the goal that these two settings give, if any. Raises a SettingError if both are set."""
        if maximize is not None and minimize is not None:
            raise SettingError("there is one main metric: set maximize or minimize, not both")
        metric = minimize if maximize is None else maximize
        if metric is None:
            return None
        if not isinstance(metric, str):
            raise SettingError(f"maximize and minimize take the name of a metric, not {metric!r}")
        return cls(metric, maximize is not None)

    @classmethod
    def resolved(cls, declared: "Goal | None", metrics: Collection[str]) -> "Goal | None":
        """Return the goal of a run whose rounds have these metrics.

        The one that a real coordinator measured on its test data comes first, as it does in a simulation.
        """
        if declared is None:
            return cls._inferred(metrics)
        public = f"{PUBLIC} {declared.metric}"
        if public in metrics:
            return cls(public, declared.maximize)
        return declared

    @classmethod
    def _inferred(cls, metrics: Iterable[str]) -> "Goal | None":
        """Return the goal of the first metric whose name ends in a word with a well-known direction."""
        for metric in metrics:
            words = re.findall("[a-z][a-z0-9]*", metric.lower())
            if any(map(_REVERSING.fullmatch, words)):
                continue
            for ending in (" ".join(words[-1:]), " ".join(words[-2:])):
                if _LOWER_IS_BETTER.fullmatch(ending):
                    return cls(metric, maximize=False)
                if _HIGHER_IS_BETTER.fullmatch(ending):
                    return cls(metric, maximize=True)
        return None

    @property
    def site_metric(self) -> str:
        """The metric as a site names it: "dice" for "median dice" or "public dice"."""
        first, _, rest = self.metric.partition(" ")
        return rest if rest and first in (*SPREADS, PUBLIC) else self.metric

    @property
    def is_robust(self) -> bool:
        """Whether no one site's report can move the metric far: it is a median, or measured in public."""
        return self.metric.startswith(("median ", f"{PUBLIC} "))

    def score(self, value: float) -> float:
        """Return a figure for which higher is always better."""
        return value if self.maximize else -value

    def worst_site(self, sites: Mapping[str, Mapping[str, float]]) -> str | None:
        """Return the site with the worst figure, among the sites' metrics of one round."""
        metric = self.site_metric
        scores = {site: self.score(figures[metric]) for site, figures in sites.items() if metric in figures}
        return min(scores, key=scores.__getitem__, default=None)
