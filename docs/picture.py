"""Draw the README's picture from the demo's results: `make demo`, then this script."""

from pathlib import Path

from simeon.report import figures
from simeon.report.run import read_records

fedavg, ours = read_records(Path("runs/demo"))
with figures.styled():
    figure = figures.new(10, 3.6)
    left, right = figure.subplots(1, 2, width_ratios=[2, 3])
    figures.draw_curves(
        left, {"simeon": ours.curve("accuracy"), "FedAvg": fedavg.curve("accuracy")}, "test accuracy"
    )
    figures.draw_weights(right, ours)
    figure.savefig(Path(__file__).with_name("demo.png"), dpi=110)
