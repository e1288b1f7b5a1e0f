"""The federation in the folder `fed`, with Flower's nodes played in memory."""

from pathlib import Path

import tomli_w
from memory_grid import MemoryGrid

from simeon.deployment import keys
from simeon.deployment.app import App
from simeon.deployment.home import pin
from simeon.deployment.operator import Federation
from simeon.deployment.site import Site
from simeon.privacy.enclave import simulated


def homes():
    return sorted(Path("fed/sites").iterdir())


def enrol_and_pin(command):
    """Take every party through the documented steps, and have the coordinator wait for nobody."""
    for home in homes():
        assert command("site", "key", home).code == 0
        assert command("enrol", "fed", home.name, home / "key.pub").code == 0
    for home in homes():
        assert command("site", "pin", home, "fed/app").code == 0
    edit("fed/operator/operator.toml", "deadline = 600", "deadline = 0.3")
    edit("fed/operator/operator.toml", "patience = 60", "patience = 0")


def pin_again():
    for home in homes():
        pin(home, App(Path("fed/app")))


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def trust_the_simulated_enclave():
    for home in homes():
        with (home / "site.toml").open("a") as file:
            file.write("\n" + tomli_w.dumps({"enclave": simulated.POLICY.model_dump()}))


def grid(first=100):
    sites = dict(enumerate(homes(), first))
    registered = {node: keys.as_registered((home / "key.pub").read_text()) for node, home in sites.items()}
    return MemoryGrid({node: Site(home).respond for node, home in sites.items()}, registered)


def train(nodes=None, **options):
    return Federation(Path("fed")).coordinate(nodes or grid(), **options)


def stop_after(number):
    def stop(_, entry):
        if entry.number == number:
            raise KeyboardInterrupt

    return stop
