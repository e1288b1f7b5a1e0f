"""A drop-in replacement for `flwr.serverapp.strategy.FedAvg`."""

from collections.abc import Callable, Iterable, Mapping
from logging import INFO, WARNING
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords, sample_nodes

from simeon.aggregation.aggregator import Aggregator
from simeon.aggregation.rules.base import Rule
from simeon.arrays.screening import Unusable
from simeon.errors import FileError, ModelError
from simeon.federation.metrics import Report, Screened, average, beside, lacking, misfits, spread
from simeon.integrations.flower.grid import failure, guarded
from simeon.integrations.flower.records import read_arrays, write_arrays
from simeon.integrations.flower.referee import Referee, combined, warn
from simeon.integrations.flower.training import Arrays
from simeon.storage import PathLike


def _fields(records: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The values in some of a reply's records, each named as a user's function would reach it."""
    return {f"{name}/{key}": value for name, record in records.items() for key, value in record.items()}


class RobustStrategy(FedAvg, Referee):
    """FedAvg's arguments and messages, with one of Simeon's rules.

    `rule` and `f` are as for `simeon.Aggregator`, or `rule` is an Aggregator. With `output`, that
    folder gets the record and the aggregator's state after each round, and the report at the end.
    """

    def __init__(
        self,
        *arguments: Any,
        rule: str | Rule | Aggregator = "simeon",
        f: int | None = None,
        output: PathLike | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._appoint(rule, f, output)
        self._least = self.min_train_nodes
        self._base: Arrays | None = None
        self._sent: list[Message] = []

    def summary(self) -> None:
        log(INFO, "\t├──> Rule: %s", self.record.header["rule"])
        super().summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run Flower's own loop. Raises `simeon.QuorumError` if every round of training was skipped."""

        def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
            if (found := evaluate_fn and evaluate_fn(number, arrays)) is not None:
                self._note(number, found)
            return found

        self._begin_run()
        central = evaluate if evaluate_fn else None
        result = super().start(
            guarded(grid), initial_arrays, num_rounds, timeout, train_config, evaluate_config, central
        )
        result.arrays = result.arrays or initial_arrays  # for a run that only evaluates
        if self._folder is not None:
            try:
                log(INFO, "Report: %s", self.write_report())
            except FileError as error:  # an earlier run's damaged record must not cost this one its model
                log(WARNING, "There is no report: %s", error)
        self._require_training()
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._base = read_arrays(arrays) or None
        if self.fraction_train:
            # FedAvg sizes its sample before it waits for the nodes to connect.
            _, connected = sample_nodes(grid, max(self.min_available_nodes, self._least), 0)
            self.min_train_nodes = self._enough(self._least, len(connected))
        self._sent = list(super().configure_train(server_round, arrays, config, grid))
        return self._sent

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = list(super().configure_evaluate(server_round, arrays, config, grid))
        return self._sent

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not (contents := self._by_node(replies)) and not self.fraction_train:
            return None, None
        models = {node: self._model(content) for node, content in contents.items()}
        model, screened = self._train(server_round, models, self._base, self._reports(contents))
        arrays = None if model is None else write_arrays(model)
        return arrays, self._metrics(screened, contents, self.train_metrics_aggr_fn)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        contents = self._by_node(replies)
        warn({node: own.reason for node, own in contents.items() if isinstance(own, Unusable)}, "left out")
        screened = self._evaluate(server_round, self._reports(contents))
        return self._metrics(screened, contents, self.evaluate_metrics_aggr_fn)

    def _by_node(self, replies: Iterable[Message]) -> dict[int, RecordDict | Unusable]:
        sent, self._sent = [message.metadata for message in self._sent], []
        asked = {metadata.message_id: metadata.dst_node_id for metadata in sent if metadata.message_id}
        found: dict[int, RecordDict | Unusable] = {}
        for reply in replies:
            # The error for a node that died names the SuperLink as its sender.
            node = asked.get(reply.metadata.reply_to_message_id, reply.metadata.src_node_id)
            if node in found:
                found[node] = Unusable("it replied twice")
            elif reply.has_error():
                found[node] = Unusable(failure(reply))
            else:
                found[node] = (
                    reply.content if isinstance(reply.content, RecordDict) else Unusable("it sent no records")
                )
        silent = dict.fromkeys((metadata.dst_node_id for metadata in sent), Unusable("it did not reply"))
        return dict(sorted({**silent, **found}.items()))

    def _model(self, content: RecordDict | Unusable) -> Arrays | Unusable:
        if isinstance(content, Unusable):
            return content
        records = content.array_records
        if self.arrayrecord_key not in records and len(records) != 1:
            return Unusable(
                f"it sent {len(records)} ArrayRecords, and none is called {self.arrayrecord_key!r}"
            )
        try:
            return read_arrays(records.get(self.arrayrecord_key, next(iter(records.values()))))
        except ModelError as error:
            return Unusable(str(error))

    def _reports(self, contents: Mapping[int, RecordDict | Unusable]) -> dict[int, Report]:
        reports: dict[int, Report] = {}
        for node, content in contents.items():
            if not isinstance(content, Unusable):
                merged = {k: v for record in content.metric_records.values() for k, v in record.items()}
                reports[node] = merged.pop(self.weighted_by_key, None), merged
        return reports

    def _metrics(
        self,
        screened: Screened,
        contents: Mapping[int, RecordDict | Unusable],
        function: Callable[[list[RecordDict], str], MetricRecord],
    ) -> MetricRecord | None:
        """FedAvg's figures or those of the user's function, and the spread beside them."""
        believed = screened.believed
        figures: Mapping[str, Any]
        if function is aggregate_metricrecords:
            # Flower's own average holds only while every reply has the same metrics.
            warn(misfits({node: own for node, (_, own) in believed.items()}), "left out of a metric")
            figures = average(believed)
        else:
            sent = {
                str(node): content
                for node, content in contents.items()
                if isinstance(content, RecordDict) and str(node) in believed
            }
            figures = self._call(function, sent)
        figures = beside(figures or {}, spread(screened))
        return MetricRecord(figures) if figures else None

    def _call(
        self, function: Callable[[list[RecordDict], str], MetricRecord], sent: Mapping[str, RecordDict]
    ) -> Mapping[str, Any]:
        # FedAvg never shows a function a reply that lacks a metric, so one may take it for zero.
        incomplete = lacking({node: _fields(content.metric_records) for node, content in sent.items()})
        warn(incomplete, "left out of your metrics function")
        fields = {
            node: _fields(content.metric_records) | _fields(content.config_records)
            for node, content in sent.items()
            if node not in incomplete
        }
        return combined(lambda nodes: function([sent[node] for node in nodes], self.weighted_by_key), fields)
