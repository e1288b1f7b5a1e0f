"""A drop-in replacement for `flwr.server.strategy.FedAvg`."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flwr.common import EvaluateRes, FitRes, Parameters, Scalar, ndarrays_to_parameters
from flwr.server import Server
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.strategy.aggregate import weighted_loss_avg

from simeon.aggregation.aggregator import Aggregator
from simeon.aggregation.rules.base import Rule
from simeon.arrays.npy import read_npy
from simeon.arrays.screening import Unusable
from simeon.errors import ModelError
from simeon.federation.metrics import Report, Screened, average, beside, spread
from simeon.integrations.flower.referee import Referee, combined
from simeon.integrations.flower.training import Arrays
from simeon.storage import PathLike

_LOSS = "loss"
_WAIT = 86_400  # seconds for clients to connect, as in Flower's own sampling


def _read(parameters: Parameters) -> Arrays | Unusable:
    try:
        return {index: read_npy(index, data) for index, data in enumerate(parameters.tensors)}
    except ModelError as error:
        return Unusable(str(error))


def _may_be_last(server_round: int) -> bool:
    """This interface tells a strategy neither the number of rounds nor that they are over.

    The `Server.fit` that is calling knows. Under any other loop, every round may be the last.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Server.fit.__code__:
            return bool(server_round >= frame.f_locals["num_rounds"])
    return True


def _evaluation(result: EvaluateRes) -> Report:
    """The loss as one of the metrics, where it may have a namesake."""
    own = {f"reported {_LOSS}" if name == _LOSS else name: value for name, value in result.metrics.items()}
    return result.num_examples, {**own, _LOSS: result.loss}


def _metrics(
    screened: Screened,
    results: list[tuple[ClientProxy, FitRes]] | list[tuple[ClientProxy, EvaluateRes]],
    function: Callable[[list[Any]], Mapping[str, Scalar]] | None,
) -> dict[str, Scalar]:
    """The figures of the user's function, if there is one, and the spread beside them."""
    if function is None:
        return beside({}, spread(screened))
    sent = {str(client.cid): (result.num_examples, result.metrics) for client, result in results}
    fields = {node: sent[node][1] for node in screened.believed}
    figures = combined(lambda nodes: function([sent[node] for node in nodes]), fields)
    return beside(figures, spread(screened))


class LegacyRobustStrategy(FedAvg, Referee):
    """As `RobustStrategy`, for the older interface. That has no end of a run, so call `write_report`."""

    def __init__(
        self,
        *,
        rule: str | Rule | Aggregator = "simeon",
        f: int | None = None,
        output: PathLike | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._appoint(rule, f, output)
        self._base: Arrays | None = None
        self._asked: list[str] = []

    def __repr__(self) -> str:
        return f"LegacyRobustStrategy(rule={self.record.header['rule']!r})"

    def num_fit_clients(self, num_available_clients: int) -> tuple[int, int]:
        size, least = super().num_fit_clients(num_available_clients)
        return size and self._enough(size, max(num_available_clients, least)), least

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        self._begin_run()
        return super().initialize_parameters(client_manager)

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: ClientManager) -> Any:
        base = _read(parameters)
        if isinstance(base, Unusable):
            raise ModelError(f"the base model is unusable: {base.reason}")
        # FedAvg sizes its sample before it waits for the clients to connect.
        client_manager.wait_for(self.min_available_clients, _WAIT)
        instructions = super().configure_fit(server_round, parameters, client_manager)
        self._base = base or None
        self._asked = [client.cid for client, _ in instructions]
        if not instructions and (self.fraction_fit or self.min_fit_clients):
            # Flower passes over such a round, and never calls `aggregate_fit`.
            why = f"no sample could be drawn from the {client_manager.num_available()} connected clients"
            self._amend(server_round, lambda entry: replace(entry, skipped=why))
            if _may_be_last(server_round):
                self._require_training()
        return instructions

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Raises `simeon.QuorumError` if the run is at its end and every round was skipped."""
        models: dict[str, Arrays | Unusable] = dict.fromkeys(
            self._asked, Unusable("it failed or did not reply")
        )
        for client, result in results:
            refused = failures and not self.accept_failures
            models[client.cid] = Unusable("another client failed") if refused else _read(result.parameters)
        reports = {client.cid: (result.num_examples, result.metrics) for client, result in results}
        model, screened = self._train(server_round, dict(sorted(models.items())), self._base, reports)
        if model is None:
            if _may_be_last(server_round):
                self._require_training()
            return None, {}
        parameters = ndarrays_to_parameters([model[index] for index in range(len(model))])
        return parameters, _metrics(screened, results, self.fit_metrics_aggregation_fn)

    def aggregate_evaluate(
        self, server_round: int, results: list[tuple[ClientProxy, EvaluateRes]], failures: list[Any]
    ) -> tuple[float | None, dict[str, Scalar]]:
        if failures and not self.accept_failures:
            return None, {}
        screened = self._evaluate(
            server_round, {client.cid: _evaluation(result) for client, result in results}
        )
        if _LOSS not in average(screened.believed):
            return None, {}
        loss = weighted_loss_avg([(count, own[_LOSS]) for count, own in screened.believed.values()])
        return loss, _metrics(screened, results, self.evaluate_metrics_aggregation_fn)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, dict[str, Scalar]] | None:
        if (found := super().evaluate(server_round, parameters)) is not None:
            self._note(server_round, {**found[1], _LOSS: found[0]})
        return found
