"""Real SuperLinks, SuperNodes and proxies on loopback. `make test-long` runs those marked long."""

import os
import re
import resource
import shutil
import signal
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from http.client import HTTPSConnection
from pathlib import Path

import httpx
import psutil
import pytest
import tomli_w
from flwr.app import Message, RecordDict
from flwr.proto.control_pb2 import ListRunsRequest, RegisterNodeRequest, StartRunRequest
from flwr.proto.fleet_pb2 import ActivateNodeRequest, RegisterNodeFleetRequest
from flwr.supercore.control import ControlHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from numpy.testing import assert_allclose
from support import need

from simeon.arrays.files import read_model
from simeon.deployment import keys
from simeon.deployment.app import App
from simeon.deployment.link import open_link
from simeon.deployment.processes import free_port, keep_local, started
from simeon.federation.record import Record
from simeon.privacy import Budget, Ledger
from simeon.privacy.enclave import simulated

RECORD = Path("fed/run/simeon/record.jsonl")
long = pytest.mark.long


def until(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.02)
    return found


def rounds():
    return Record.read(RECORD).rounds if RECORD.exists() else []


def child(process, name):
    return until(lambda: next((c for c in process.children() if name in " ".join(c.cmdline())), None))


@pytest.fixture
def launch(command, monkeypatch):
    """Start `simeon ...` as a process, which ends with the test."""
    need(shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), "nginx")
    monkeypatch.setattr(os, "environ", os.environ.copy() | {"OMP_NUM_THREADS": "1"})
    keep_local(Path("flower"))
    processes = []

    def start(*arguments, program=(sys.executable, "-m", "simeon")):
        with Path(f"{len(processes)}.log").open("w") as log:
            processes.append(
                psutil.Popen([*program, *map(str, arguments)], stdout=log, stderr=log, env=os.environ)
            )
        processes[-1].said = Path(log.name).read_text
        return processes[-1]

    yield start
    alive = [process for process in processes if process.poll() is None]
    for process in alive:
        process.resume()
        process.terminate()
    assert not psutil.wait_procs(alive, 60)[1]


def federate(command, sites, *settings, mode="clear"):
    text = "\n".join(
        [f'privacy.mode = "{mode}"', f"clients.count = {sites}", "evaluate_every = 99", *settings]
    )
    Path("mine.toml").write_text(text)
    assert command("init", "fed", "mine.toml", "--address", f"127.0.0.1:{free_port()}").code == 0
    Path("fed/operator/operator.toml").write_text("deadline = 120\npatience = 90")
    homes = sorted(Path("fed/sites").iterdir())
    for home in homes:
        command("site", "key", home)
        command("enrol", "fed", home.name, home / "key.pub")
    for home in homes:
        assert command("site", "pin", home, "fed/app").code == 0
    return homes


def assert_as_simulated(command):
    assert command("run", "mine.toml", "-o", "simulated").code == 0
    expected = Record.read(Path("simulated/simeon/record.jsonl")).rounds
    assert [entry.number for entry in rounds()] == [entry.number for entry in expected]
    for ours, theirs in zip(rounds(), expected, strict=True):
        assert ours.weights == pytest.approx(theirs.weights, abs=1e-4)
    real = read_model(Path("fed/run/simeon/model.safetensors"))
    for name, array in read_model(Path("simulated/simeon/model.safetensors")).items():
        assert_allclose(real[name], array, atol=1e-5)


@long
def test_one_command_trains_on_loopback_and_stops_what_it_started(command, launch):
    Path("mine.toml").write_text('privacy.mode = "clear"\nclients.count = 3\nrounds = 1')
    assert command("init", "fed", "mine.toml", "--address", f"127.0.0.1:{free_port()}").code == 0
    up = launch("up", "fed")
    until(lambda: RECORD.exists() and "train" in Path("fed/sites/client-00/logs/site.log").read_text())
    family = up.children(recursive=True)
    ends = [end for p in [up, *family] for c in p.net_connections() for end in (c.laddr, c.raddr) if end]
    assert {end.ip for end in ends} == {"127.0.0.1"}
    assert command("report", "fed").code == 0
    assert up.wait(180) == 0, up.said()
    assert not psutil.wait_procs(family, 10)[1]
    assert "client-02" in Path("fed/run/report.html").read_text(encoding="utf-8")
    assert_as_simulated(command)


def test_a_site_reaches_only_the_fleet_and_only_with_an_enrolled_key(command, launch):
    home, app = federate(command, 3)[0], App(Path("fed/app"))
    address, authority = app.enrolment.address, app.files["ca.crt"]
    keys.make_key(Path("stranger"))

    def fleet(path):
        key = keys.read_private_key(path)
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        return FleetHttpClient.from_server_address(address, False, authority, [signer]), keys.as_registered(
            keys.public_line(path)
        )

    with open_link(app, Path("fed/operator"), "127.0.0.1") as link:
        (own, enrolled), (other, unknown) = fleet(home / "key"), fleet(Path("stranger"))
        control = ControlHttpClient.from_server_address(address, False, authority, [])
        for call, request in (
            (other.ActivateNode, ActivateNodeRequest(public_key=unknown, heartbeat_interval=30)),
            (other.ActivateNode, ActivateNodeRequest(public_key=enrolled, heartbeat_interval=30)),
            (other.RegisterNode, RegisterNodeFleetRequest(public_key=unknown)),
        ):
            with pytest.raises(httpx.HTTPStatusError):
                call(request)
        for call, request in (
            (control.RegisterNode, RegisterNodeRequest(public_key=unknown)),
            (control.StartRun, StartRunRequest()),
        ):
            with pytest.raises(httpx.HTTPStatusError, match="403"):
                call(request)
        assert own.ActivateNode(ActivateNodeRequest(public_key=enrolled, heartbeat_interval=30)).node_id
        assert not link.control.client.ListRuns(ListRunsRequest()).run_dict
        for path in (
            "/v1/fleet/../control/list-runs",
            "/v1/fleet/%2e%2e/control/list-runs",
            "/v1/runtime/acquire-task",
            "/docs",
        ):
            with closing(
                HTTPSConnection(address, context=ssl.create_default_context(cadata=authority.decode()))
            ) as web:
                web.request("POST", path)
                assert web.getresponse().status == 403


@long
def test_the_coordinators_side_can_fail_in_any_way_and_no_round_is_lost_or_repeated(command, launch):
    homes = federate(
        command, 4, "rounds = 7", "server.optimizer = 'adam'", "attackers.count = 1", "attack = 'sign-flip'"
    )
    for home in homes:
        launch("site", "run", home)

    # Killed with a checkpoint half written.
    dying = (
        "import os, simeon.cli, simeon.storage as s\n"
        "def save(arrays, path, metadata):\n"
        "    whole(arrays, path, metadata)\n"
        "    if '\"round\": 2' in metadata['simeon']: os.truncate(path, 500); os.kill(os.getpid(), 9)\n"
        "whole, s.save_file = s.save_file, save\n"
        "simeon.cli.main()"
    )
    serve = launch("serve", "fed", program=(sys.executable, "-c", dying))
    family = [child(serve, "flower-superlink"), child(serve, "nginx")]
    assert serve.wait(180) == -signal.SIGKILL, serve.said()
    assert not psutil.wait_procs(family, 20)[1]

    # Killed while the sites train.
    serve = launch("serve", "fed")
    until(lambda: "round 3: 'train'" in Path("0.log").read_text())
    family, acknowledged = serve.children(), rounds()
    serve.kill()
    assert not psutil.wait_procs(family, 20)[1]

    # The SuperLink is killed, and then the disk takes no more.
    serve = launch("serve", "fed")
    until(lambda: "round 4: 'train'" in Path("0.log").read_text())
    child(serve, "flower-superlink").kill()
    until(lambda: "round 5\n" in serve.said() or "round 5;" in serve.said())
    serve.rlimit(resource.RLIMIT_FSIZE, (RECORD.stat().st_size + 2000,) * 2)
    assert serve.wait(180) == 1
    assert "cannot write" in serve.said()

    serve = launch("serve", "fed")
    assert serve.wait(240) == 0, serve.said()
    assert rounds()[: len(acknowledged)] == acknowledged
    assert_as_simulated(command)


@long
def test_a_killed_site_and_a_straggler_miss_their_rounds_and_return(command, launch):
    homes = federate(command, 5, "rounds = 99", "attackers.count = 1", "attack = 'sign-flip'")
    sites = [launch("site", "run", home) for home in homes]
    Path("fed/operator/operator.toml").write_text("deadline = 20\npatience = 30")
    until(lambda: all(site.children() for site in sites))
    launch("serve", "fed")
    until(lambda: len(rounds()) >= 2)
    before, node = rounds()[-1], child(sites[4], "flower-supernode")
    sites[0].suspend()
    sites[4].suspend()
    time.sleep(5)  # their nodes take the round's message
    node.kill()
    sites[4].kill()
    missed = until(lambda: next((r for r in rounds() if len(r.rejected) == 2), None))
    assert missed.rejected == dict.fromkeys(["client-00", "client-04"], "it missed the deadline")
    assert len(missed.weights) == 3
    sites[0].resume()
    launch("site", "run", homes[4])
    back = until(lambda: next((r for r in rounds()[missed.number :] if not r.rejected), None), 300)
    assert max(before.weights["client-04"], back.weights["client-04"]) < 0.05
    assert back.weights["client-00"] > 0.15


FAULTY = """
import time
import numpy as np
import simeon

class Faulty(simeon.Task):
    def initial(self, seed):
        return {"mean": np.zeros(2)}

    def load(self, source):
        return np.array([int(source), 1.0])

    def train(self, model, data, context):
        fault = context.round if context.site == "site-02" else 0
        if fault == 1:
            raise ValueError("patient 17")
        if fault == 3:
            time.sleep(600)
        return {"mean": np.zeros(3) if fault == 5 else (model["mean"] + data) / 2}

    def evaluate(self, model, data):
        return {"error": 1234 * abs(model["mean"] - data).sum()}
"""


@long
def test_a_task_that_raises_hangs_or_returns_the_wrong_tensors_costs_its_site_one_round(command, launch):
    Path("faulty.py").write_text(FAULTY)
    federate(command, 3, 'task = "faulty.py:Faulty"', "sites = 3", "rounds = 6", 'rules = "mean"')
    Path("fed/operator/operator.toml").write_text("deadline = 25\npatience = 25")
    up = launch("up", "fed")
    assert up.wait(300) == 0, up.said()
    record = Path("fed/run/mean/record.jsonl")
    refusal = {"site-02": "it refused: its task failed, and its own log has the cause"}
    assert [entry.rejected for entry in Record.read(record).rounds] == [refusal, {}] * 3
    assert "patient" not in up.said() + record.read_text()
    assert "round 6; error 915.9;" in up.said()
    log = Path("fed/sites/site-02/logs/site.log").read_text()
    for cause in ('raise ValueError("patient 17")', "time.sleep(600)", "'mean' has shape (3,), not (2,)"):
        assert cause in log


@long
def test_a_site_never_runs_the_code_that_it_is_sent(command, launch):
    home, app = federate(command, 3)[0], App(Path("fed/app"))
    launch("site", "run", home)
    files = {
        "pyproject.toml": app.files["pyproject.toml"].replace(
            b"simeon.deployment.components:client", b"other:client"
        ),
        "other.py": f"open({str(Path('ran').absolute())!r}, 'w')".encode(),
    }
    with open_link(app, Path("fed/operator"), "127.0.0.1") as link, link.run(files) as grid:
        (node,) = until(lambda: time.sleep(0.3) or list(grid.get_node_ids()))
        (reply,) = grid.send_and_receive([Message(RecordDict(), node, "train")], timeout=60)
    assert "not the one that this site pinned" in reply.error.reason
    assert not Path("ran").exists()


@long
def test_the_app_also_runs_under_flowers_own_commands(command, launch):
    homes, folder, port = federate(command, 3, "rounds = 1"), Path("fed").absolute(), free_port()
    address = f"127.0.0.1:{port}"
    authority = folder / "app/ca.crt"
    flwr = Path(sys.executable).with_name("flwr")
    Path("flower").mkdir()
    Path("flower/config.toml").write_text(
        f'[superlink.lab]\naddress = "{address}"\nroot-certificates = "{authority}"'
    )
    tls = (
        "--ssl-ca-certfile",
        authority,
        "--ssl-certfile",
        folder / "operator/server.crt",
        "--ssl-keyfile",
        folder / "operator/server.key",
    )
    with ExitStack() as stack:
        place = "--host", "127.0.0.1", "--port"
        stack.enter_context(
            started(Path("link.log"), "flower-superlink", "--enable-supernode-auth", *tls, *place, port)
        )
        for home in homes:
            register = [flwr, "supernode", "register", home / "key.pub", "lab"]
            until(
                lambda register=register: (
                    not subprocess.run(register, env=os.environ, capture_output=True).returncode
                )
            )
            own = "--auth-supernode-private-key", home / "key", "--node-config", f'folder="{home.absolute()}"'
            link = "--superlink", address, "--root-certificates", authority
            stack.enter_context(
                started(home / "node.log", "flower-supernode", *link, *own, *place, free_port())
            )
        subprocess.run(
            [flwr, "run", "fed/app", "lab", "--run-config", f'folder="{folder}"'], env=os.environ, check=True
        )
        until(Path("fed/run/simeon/model.safetensors").exists, 240)
    assert_as_simulated(command)


@long
def test_a_failed_run_exits_with_the_cause(command, launch):
    home = federate(command, 3)[0]
    (home / "site.toml").write_text('name = "client-00"')
    up = launch("up", "fed")
    assert up.wait(120) == 1
    assert "'client-00' stopped" in up.said()
    assert "set data to the path" in up.said()


@long
@pytest.mark.parametrize("mode", ["masked", "committee", "homomorphic", "enclave"])
def test_each_private_mode_with_dp_sgd_over_real_nodes(mode, command, launch):
    rule = "simeon" if mode in ("committee", "enclave") else "mean"
    training = "training = { batch_size = 100, learning_rate = 1.0, epochs = 8 }"
    homes = federate(
        command, 3, "rounds = 1", f'rules = "{rule}"', "privacy.dp.epsilon = 8", training, mode=mode
    )
    # No setting makes a site trust the test root, so these processes are changed from within.
    patch = "from simeon.deployment import roles; from simeon.privacy.enclave import simulated; "
    patch += "roles.Platform = simulated.SimulatedPlatform"
    for home in homes:
        with (home / "site.toml").open("a") as file:
            file.write("\n" + tomli_w.dumps({"enclave": simulated.POLICY.model_dump()}))
        launch(
            "site",
            "run",
            home,
            program=(sys.executable, "-c", f"{patch}; import simeon.cli; simeon.cli.main()"),
        )
    serve = launch("serve", "fed")
    assert serve.wait(400) == 0, serve.said()
    (entry,) = Record.read(Path("fed/run", rule, "record.jsonl")).rounds
    assert not any([entry.skipped, entry.rejected, entry.note, entry.weights, entry.sites])
    assert (
        float(
            re.search(
                r"'accuracy': ([\d.]+)", Path(f"{homes.index(Path('fed/sites/client-00'))}.log").read_text()
            )[1]
        )
        > 0.5
    )
    assert Path("fed/sites/client-00/ledger.json").exists()


@long
def test_the_lora_example_learns_on_real_processes_with_dp_sgd(command, launch):
    import lora

    experiment = Path(lora.__file__).with_suffix(".toml")
    done = command("init", "fed", experiment, "--address", f"127.0.0.1:{free_port()}")
    assert done.code == 0, done.err
    Path("fed/operator/operator.toml").write_text('test = "99"\npatience = 300')
    up = launch("up", "fed")
    assert up.wait(900) == 0, up.said()
    assert not any(entry.skipped or entry.rejected or entry.sites for entry in rounds())
    task = lora.make_task()
    first_loss = task.evaluate(task.initial(0), task.load("99"))["loss"]
    assert rounds()[-1].metrics["public loss"] < first_loss - 0.3
    assert all("lora_" in name for name in read_model(Path("fed/sites/north/model.safetensors")))
    assert 7.8 < Ledger(Budget(epsilon=8.0), Path("fed/sites/north/ledger.json")).spent <= 8
