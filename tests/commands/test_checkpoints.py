"""`simeon aggregate` keeps all of the base that it does not aggregate."""

import json
import os
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

MEAN = "--rule", "mean"
ODD = {
    "flags": torch.tensor([True, False]),
    "phases": torch.tensor([1 + 2j, 3j]),
    "narrow": torch.tensor([0.5, 2.0]).to(torch.float8_e4m3fn),
}
NESTINGS = {
    "lightning": lambda weights: {"epoch": 7, "state_dict": weights, "optimizer": {"m": torch.ones(2)}},
    "deep": lambda weights: {"model": {"state_dict": weights, "arch": "mlp"}, "rng": torch.zeros(3)},
    "own name": lambda weights: {"net": weights, "optimizer": {"state": {0: {"m": torch.ones(2)}}}},
    "with a loss": lambda weights: {"net": weights, "loss": torch.tensor(0.5), "rng": torch.ones(9).byte()},
    "deep, with scores": lambda weights: {"a": {"b.c": weights}, "losses": torch.ones(3), "n": torch.ones(1)},
    "model is a setting": lambda weights: {"model": {"width": 4}, "net": weights},
    "flat": lambda weights: {**weights, "epoch": 7, "best": 0.1, "config": {"width": 4}},
    "with an average": lambda weights: {"model": weights, "ema": {"w": torch.zeros(4)}, 3: None},
}


def filled(value):
    """Return a state dict whose one tensor holds this value throughout."""
    return {"w": torch.full((4,), float(value))}


def save(contents, path, metadata=None):
    """Write a file of the kind that its ending names, and return its path."""
    if path.endswith(".safetensors"):
        safetensors.torch.save_file(contents, path, metadata)
    else:
        torch.save(contents, path)
    return path


def sites(ending=".pt", metadata=None, **more):
    """Three files, whose mean is 2."""
    return [save(filled(i) | more, f"{i}{ending}", metadata) for i in (1, 2, 3)]


def header(path):
    """Return the metadata of a safetensors file."""
    with safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_checkpoint_changes_only_in_its_weights(command, nesting):
    nest = NESTINGS[nesting]
    torch.save(nest(filled(0)), "g.ckpt")
    done = command("aggregate", *sites(), "--base", "g.ckpt", "-o", "g.ckpt", *MEAN)
    assert "Kept as in the base" in done.out
    assert repr(torch.load("g.ckpt", weights_only=True)) == repr(nest(filled(2)))


@pytest.mark.parametrize("nesting", NESTINGS)
def test_sites_may_send_whole_checkpoints(command, nesting):
    nest = NESTINGS[nesting]
    files = [save(nest(filled(i)), f"{i}.pt") for i in (1, 2, 3)]
    assert (
        command("aggregate", *files, "--base", save(nest(filled(0)), "g.pt"), "-o", "g.pt", *MEAN).code == 0
    )
    assert repr(torch.load("g.pt", weights_only=True)) == repr(nest(filled(2)))


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize(
    ("nest", "cause"),
    [
        (lambda i: {"net": filled(i), "prompt": torch.ones(3)}, "either could be the model"),
        (lambda i: {"encoder": filled(i), "decoder": filled(i)}, "either could be the model"),
        (lambda i: {"nets": [filled(i)], "loss": torch.tensor(0.5)}, "in a list"),
        (lambda i: {"model": filled(i), "critic": filled(i)}, "most sites changed tensor 'critic/w'"),
        (lambda i: {"model": filled(i), "prompt": filled(i)["w"]}, "most sites changed tensor 'prompt'"),
    ],
)
def test_trained_weights_are_never_ignored(command, nest, cause, with_base):
    files = [save(nest(i), f"{i}.pt") for i in (1, 2, 3)]
    base = ["--base", save(nest(0), "g.pt")] * with_base
    done = command("aggregate", *files, *base, "-o", "next.pt")
    assert (done.code, cause in done.err, Path("next.pt").exists()) == (1, True, False)


def test_training_state_and_one_sites_changes_beside_the_model_stop_no_round(command):
    def checkpoint(i):
        optimiser = {"state": {0: filled(i)}, "param_groups": []}
        return {"model": filled(i), "teacher": filled(i == 3), "model_ema": filled(i), "o": optimiser}

    files = [save(checkpoint(i), f"{i}.pt") for i in (1, 2, 3)]
    command("aggregate", *files, "--base", save(checkpoint(0), "g.pt"), "-o", "g.pt", *MEAN)
    assert repr(torch.load("g.pt", weights_only=True)) == repr(checkpoint(0) | {"model": filled(2)})


@pytest.mark.parametrize(
    ("sent", "banned"),
    [
        ({"b": torch.ones(2)}, True),
        ({"b": torch.full((2,), torch.nan)}, False),
        ({"b": torch.ones(3)}, False),
        ({"b": torch.ones(2), "unknown": torch.ones(2)}, False),
    ],
)
def test_sites_that_are_left_out_have_no_say_in_what_is_sent(command, sent, banned):
    bias = {"b": torch.zeros(2)}
    others = [save(sent, f"other-{i}.pt") for i in range(4)]
    bans = [f"--ban=other-{i}" for i in range(4)] * banned
    base = save(filled(0) | bias, "g.pt")
    command("aggregate", *sites(**bias), *others, *bans, "--base", base, "-o", base, *MEAN)
    assert repr(torch.load(base, weights_only=True)) == repr(filled(2) | bias)


def test_a_site_that_trains_what_most_do_not_send_is_named(command):
    files = [*sites(), save(filled(2) | {"b": torch.ones(2)}, "more.pt")]
    base = save(filled(0) | {"b": torch.zeros(2)}, "g.pt")
    report = json.loads(command("aggregate", *files, "--base", base, "-o", base, *MEAN, "--json").out)
    assert (report["kept"], list(report["reasons"])) == (["b"], ["more"])


def test_a_small_file_of_vast_views_is_left_out(command):
    vast = save({"w": torch.ones(1).expand(10**12)}, "vast.pt")
    done = command("aggregate", *sites(), vast, "-o", "next.pt", "--state", "state", "--json")
    assert list(json.loads(done.out)["rejected"]) == ["vast"]


@pytest.mark.parametrize(("base", "names"), [("g.pt", "w"), ("g.pt", "wb"), ("g.safetensors", "wb")])
def test_a_frozen_copy_of_the_model_is_kept(command, base, names):
    def network(prefix, value):
        tensors = {"w": torch.full((2, 2), value), "b": torch.full((2,), value)}
        return {f"{prefix}.{name}": tensors[name] for name in names}

    files = [save(network("student", value), f"{value}.pt") for value in (1.0, 2.0, 3.0)]
    save(network("student", 9.0) | network("teacher", 9.0), base)
    command("aggregate", *files, "--base", base, "-o", "next.pt", *MEAN)
    expected = network("student", 2.0) | network("teacher", 9.0)
    torch.testing.assert_close(torch.load("next.pt", weights_only=True), expected)


def test_weights_that_share_their_storage_move_together(command):
    table = torch.zeros(2, 3)
    files = [save({"embed": table + i}, f"{i}.pt") for i in (1, 2, 3)]
    command("aggregate", *files, "--base", save({"embed": table, "head": table}, "g.pt"), "-o", "g.pt", *MEAN)
    torch.testing.assert_close(torch.load("g.pt", weights_only=True), {"embed": table + 2, "head": table + 2})


def test_tied_weights_stay_tied_from_round_to_round(command):
    table = torch.ones(2, 3)
    save({"embed": table, "head": table, "b": torch.zeros(2)}, "g.pt")
    for round in (10, 20):
        files = [save({"embed": table + round + i, "b": torch.ones(2)}, f"{i}.pt") for i in (1, 2, 3)]
        command("aggregate", *files, "--base", "g.pt", "-o", "g.pt", *MEAN)
    torch.testing.assert_close(torch.load("g.pt", weights_only=True)["head"], table + 22)


def test_a_tie_that_the_base_no_longer_shows_is_not_left_behind(command):
    table = torch.ones(2, 3)
    save({"embed": table, "head": table.clone(), "b": torch.zeros(2)}, "g.pt")
    files = [save({"embed": table + i, "b": torch.ones(2)}, f"{i}.pt") for i in (1, 2, 3)]
    done = command("aggregate", *files, "--base", "g.pt", "-o", "next.pt", *MEAN)
    assert (done.code, "'head' is missing" in done.err) == (1, True)


def test_a_state_dict_keeps_its_modules_versions(command):
    base = OrderedDict(filled(0))
    base._metadata = {"": {"version": 2}}
    command("aggregate", *sites(), "--base", save(base, "g.pt"), "-o", "next.pt")
    assert torch.load("next.pt", weights_only=True)._metadata == base._metadata


def test_an_archive_keeps_its_text_and_what_the_sites_do_not_send(command):
    rest = {"epoch": np.array(7), "arch": np.array("mlp"), "adam.m": np.arange(4.0)}
    np.savez("g.npz", w=np.zeros(4, np.float32), **rest)
    done = command("aggregate", *sites(), "--base", "g.npz", "-o", "g.npz", *MEAN, "--json")
    assert sorted(json.loads(done.out)["kept"]) == sorted(rest)
    np.testing.assert_equal(dict(np.load("g.npz")), {"w": np.full(4, 2.0), **rest})


def test_a_tied_weight_is_never_left_behind_by_its_twin(command):
    table = torch.arange(6.0).reshape(2, 3)
    base = save({"embed": table, "head": table.clone()}, "g.safetensors")
    files = [save({"embed": table + i}, f"{i}.pt") for i in range(3)]
    assert "'head' is missing" in command("aggregate", *files, "--base", base, "-o", base).err


def test_a_header_is_the_bases_or_else_what_most_sites_agree_on(command):
    files = sites(".safetensors", {"format": "pt", "lora_alpha": "16"})
    files.append(save(filled(2), "odd.safetensors", {"lora_alpha": "999", "more": "x"}))
    command("aggregate", *files, "-o", "next.safetensors")
    assert header("next.safetensors") == {"format": "pt", "lora_alpha": "16"}
    base = save(filled(0), "g.safetensors", {"lora_alpha": "32"})
    command("aggregate", *files, "--base", base, "-o", base)
    assert header(base) == {"lora_alpha": "32"}


def test_a_conversion_names_what_it_leaves_behind(command):
    torch.save(NESTINGS["lightning"](filled(0)), "g.ckpt")
    save(filled(0), "g.safetensors", {"format": "pt", "lora_alpha": "16"})
    for base, lost in (("g.ckpt", "epoch, optimizer"), ("g.safetensors", "lora_alpha")):
        done = command("aggregate", *sites(), "--base", base, "-o", "next.npz")
        assert f"Not kept in next.npz: {lost}." in done.err
    assert not command("aggregate", *sites(), "-o", "next.npz").err


@pytest.mark.parametrize("base", ["g.pt", "g.safetensors"])
@pytest.mark.parametrize("out", ["next.pt", "next.safetensors"])
def test_odd_tensors_pass_through_either_kind_of_file(command, base, out):
    files = [*sites(".pt", **ODD)[:2], sites(".safetensors", **ODD)[2]]
    done = command("aggregate", *files, "--base", save(filled(0) | ODD, base), "-o", out, *MEAN)
    assert "3 of 3 sites" in done.out
    found = torch.load(out, weights_only=True) if out == "next.pt" else safetensors.torch.load_file(out)
    for name, tensor in (filled(2) | ODD).items():
        assert (found[name].dtype, found[name].tolist()) == (tensor.dtype, tensor.tolist())


@pytest.mark.parametrize("state", [{"mode": "fast", "sizes": [1, 2]}, 3, None])
def test_extra_state_passes_through_or_is_refused_by_a_file_that_cannot_hold_it(command, state):
    extra = {"layer._extra_state": state}
    arguments = "aggregate", *sites(**extra), "--base", save(filled(0) | extra, "g.pt"), *MEAN
    assert command(*arguments, "-o", "next.pt").code == 0
    assert repr(torch.load("next.pt", weights_only=True)) == repr(filled(2) | extra)
    assert "'layer._extra_state' is not one" in command(*arguments, "-o", "next.safetensors").err


@pytest.mark.parametrize(("version", "code"), [("2.6.0", 1), ("2.9.1+cpu", 1), ("2.10.0+cu128", 0)])
def test_torch_files_need_a_torch_that_reads_them_safely(command, monkeypatch, version, code):
    files = sites()
    monkeypatch.setattr(torch, "__version__", version)
    done = command("aggregate", *files, "-o", "next.npz")
    assert done.code == code
    assert ("CVE-2026-24747" in done.err and ".safetensors" in done.err) == bool(code)
    assert command("aggregate", *sites(".safetensors"), "-o", "next.pt").code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("base", ["g.safetensors", "g.ckpt"])
def test_the_base_is_released_before_it_is_replaced(command, monkeypatch, base):
    save(filled(0) | {"frozen": torch.ones(3)}, base)
    replace = os.replace
    held = []

    def watch(source, target):
        if Path(target).name == base:
            descriptors = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
            held.append(str(target) in Path("/proc/self/maps").read_text() or str(target) in descriptors)
        replace(source, target)

    monkeypatch.setattr(os, "replace", watch)
    command("aggregate", *sites(), "--base", base, "-o", base, "--state", "state")
    assert held == [False]


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_too_many_files_for_the_memory_give_the_cause(tmp_path, random):
    for i in range(5000):
        save_file({"w": random.random(10, np.float32)}, tmp_path / f"{i}.safetensors")
    line = f"ulimit -v 1000000; exec {sys.executable} -m simeon aggregate *.safetensors -o next.npz"
    environment = os.environ | {"OMP_NUM_THREADS": "2"}  # each thread reserves addresses
    done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: there is not enough memory")
