"""What each privacy mode costs, beside Flower's SecAgg+, MPyC, and TenSEAL with NVFlare's parameters.

Times are CPU seconds of one party in one round. Name parts to run only those: modes, gram, large, wire.
"""

import copy
import logging
import statistics
import subprocess
import sys
import time
from collections import Counter

import numpy as np
from memory_grid import MemoryGrid

# isort: split
import tenseal
from flwr.app import ConfigRecord, Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects

from simeon.arrays.kernels.threads import quiet_blas
from simeon.integrations.flower.wire import pack
from simeon.privacy import rehearse
from simeon.privacy.committee import field

MPYC = """
import sys, time, numpy as np
from mpyc.runtime import mpc
async def main(n, d):
    await mpc.start()
    secure = mpc.SecFld(2**61 - 1)
    rows = mpc.input(secure.array(np.random.randint(2**61 - 1, size=(n, d))), senders=0)
    await mpc.gather(rows)
    start = time.process_time()
    await mpc.output(rows @ rows.T)
    print("took", time.process_time() - start)
    await mpc.shutdown()
mpc.run(main(20, 10_000))
"""


def updates_of(n, d):
    return np.random.default_rng(0).standard_normal((n, d), np.float32) / 100


def on_the_wire(content):
    return sum(len(part.deflate()) for part in get_all_nested_objects(content).values())


def secagg(updates):
    """A client's time and upload, and the server's time, with every client holding a share as in ours."""
    n, cpu, sent = len(updates), Counter(), Counter()

    def node(number, update):
        class Client(NumPyClient):
            def fit(self, parameters, config):
                return [update], 1000, {}

        app = ClientApp(lambda context: Client().to_client(), mods=[secaggplus_mod])
        context = Context(1, number, {}, RecordDict(), {})

        def respond(message):
            start = time.process_time()
            message.content = copy.deepcopy(message.content)
            began = time.process_time()
            reply = app(message, context)
            cpu[number] += time.process_time() - began
            sent[number] += on_the_wire(reply.content)
            cpu["not the server's"] += time.process_time() - start
            return reply

        return respond

    grid = MemoryGrid({number: node(number, update) for number, update in enumerate(updates, 2)})
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}))
    for number in grid.nodes:
        context.client_manager.register(GridClientProxy(number, grid, 1))
    context.state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 1})
    context.state[constant.MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(
        ndarrays_to_parameters([updates[0] * 0]), True
    )
    start = time.process_time()
    SecAggPlusWorkflow(n, 12)(grid, context)
    server = time.process_time() - start - cpu.pop("not the server's")
    (mean,) = context.state[constant.MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    assert np.allclose(mean, updates.mean(0), atol=1e-4)
    return statistics.median(cpu.values()), server, 0, sent[2]


def nvflare(updates):
    """CKKS at 8192 with moduli of 60, 40 and 40 bits. Three clients are timed, and scaled to the cohort."""
    keys = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 40], n_threads=1)
    keys.global_scale, clock, total = 2**40, [time.process_time()], None
    chunks = range(0, updates.shape[1], 4096)
    sent = [
        [tenseal.ckks_vector(keys, u[i : i + 4096].tolist()).serialize() for i in chunks] for u in updates[:3]
    ]
    clock.append(time.process_time())
    for own in sent:
        weighted = [tenseal.ckks_vector_from(keys, part) * (1 / 3) for part in own]
        total = [a + b for a, b in zip(total, weighted, strict=True)] if total else weighted
    clock.append(time.process_time())
    mean = np.concatenate([tenseal.ckks_vector_from(keys, part.serialize()).decrypt() for part in total])
    client, server, decrypting = np.diff([*clock, time.process_time()])
    assert np.allclose(mean, updates[:3].mean(0), atol=1e-4)
    return client / 3, server / 3 * len(updates), decrypting, sum(map(len, sent[0]))


def ours(updates, **options):
    rehearse(updates[:5, :3000], **options)  # compile
    found = rehearse(updates, **options)
    cpu, sent = dict(found.cpu), [pack([m], "") for m in found.messages if m.sender == "site-0"]
    client, server = statistics.median(cpu.pop(i) for i in range(len(updates))), cpu.pop("coordinator")
    return client, server, max(cpu.values(), default=0), sum(map(on_the_wire, sent))


def row(name, updates, client, server, helper, upload):
    print(
        f"| {name} | {client:.3f} | {server:.3f} | {helper:.2f} | {upload / updates.shape[1]:.2f} |",
        flush=True,
    )


HEAD = "\n| | Client, s | Coordinator, s | Helper, s | Upload, bytes a value |\n|---|--:|--:|--:|--:|"


def modes():
    updates = updates_of(20, 1_000_000)
    print(f"\n20 × 1M\n{HEAD}")
    row("Flower's SecAgg+", updates, *secagg(updates))
    row("TenSEAL with NVFlare's parameters", updates, *nvflare(updates))
    for name, options in {
        "clear": {"mode": "clear"},
        "masked": {"mode": "masked"},
        "masked, 7 bits": {"mode": "masked", "bits": 7},
        "committee of three": {"holders": 3},
        "committee of four": {},
        "homomorphic": {"mode": "homomorphic"},
        "enclave, simulated": {"mode": "enclave"},
    }.items():
        row(name, updates, *ours(updates, **options))


def gram():
    """MPyC plays one party, on numbers of a share's size: each of three does the same products."""
    said = subprocess.run([sys.executable, "-c", MPYC], capture_output=True, text=True, check=True).stdout
    theirs, block = (
        100 * float(said.partition("took")[2].split()[0]),
        field.random_elements(None, 20, field.BLOCK),
    )
    with quiet_blas():
        (products := field.InnerProducts(20)).add(block)
        start = time.process_time()
        for _ in range(0, 1_000_000, field.BLOCK):
            products.add(block)
        products.result()
    took = time.process_time() - start
    print(f"\nThe Gram step at 20 × 1M: {took:.3f} s. MPyC's, scaled from 20 × 10,000: {theirs:.1f} s.")


def large():
    print(HEAD)
    row("masked, 500 × 100,000", updates := updates_of(500, 100_000), *ours(updates, mode="masked"))
    for n, d in ((100, 1_000_000), (20, 25_000_000)):
        row(f"committee of three, {n} × {d:,}", updates := updates_of(n, d), *ours(updates, holders=3))


def wire():
    updates = updates_of(20, 101_770)
    print(f"\nThe 784-128-10 perceptron\n{HEAD}")
    for mode, bits in (("clear", 4), ("masked", 7), ("masked", 6)):
        row(f"{mode}, {bits} bits", updates, *ours(updates, mode=mode, bits=bits))


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for part in sys.argv[1:] or ("modes", "gram", "large", "wire"):
        {"modes": modes, "gram": gram, "large": large, "wire": wire}[part]()
