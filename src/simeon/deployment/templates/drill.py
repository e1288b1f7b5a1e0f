"""This app is a drill: the attackers that experiment.toml names carry out its [attack]."""

from simeon.simulation.attacks.drill import Drill

drill = Drill
