"""The built-in data sets, and users' own."""

import functools
import http.server
import os
import threading

import numpy as np
import pytest
from PIL import Image

import simeon
from simeon.experiment.schema import Data, Experiment
from simeon.lab import sources
from simeon.lab.data import load_dataset


def load(name, path):
    return load_dataset(Experiment(data=Data(name=name, path=path and str(path))))


@pytest.fixture
def fashion():
    if not sources.FASHION_DEBIAN.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "needs Debian's dataset-fashion-mnist"
        )
    return sources.FASHION_DEBIAN


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Stand in, on loopback, for the site that Fashion-MNIST comes from."""
    servers = []

    def start(folder):
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        servers.append(server := http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(sources, "FASHION_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(sources, "FASHION_DEBIAN", tmp_path / "none")
        monkeypatch.setattr(sources, "user_cache_path", lambda _: tmp_path / "cache")

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_fashion_mnist_is_downloaded_once(fashion, serve, tmp_path):
    serve(fashion)
    inputs, labels, test_inputs, _ = sources.fashion_mnist(None)
    assert (inputs.shape, len(test_inputs)) == ((60_000, 1, 28, 28), 10_000)
    serve(tmp_path)  # which has nothing
    assert (sources.fashion_mnist(None)[1] == labels).all()


def test_a_download_with_the_wrong_checksum_is_not_kept(serve, tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").touch()
    serve(tmp_path)
    with pytest.raises(simeon.FileError, match="checksum"):
        sources.fashion_mnist(None)
    assert not list((tmp_path / "cache" / "fashion-mnist").iterdir())


def test_an_image_folder(tmp_path):
    for label, colour in (("cat", "red"), ("dog", "blue")):
        (tmp_path / label).mkdir()
        for name in ("Thumbs.db", "._1.png"):
            (tmp_path / label / name).write_text("litter")
        for i in range(5):
            Image.new("RGB", (6, 4), colour).save(tmp_path / label / f"{i}.PNG")
    data = load("images", tmp_path)
    assert (data.inputs.shape, data.classes) == ((8, 3, 4, 6), 2)
    assert ((data.inputs[:, 2, 0, 0] > 0) == data.labels).all()


def test_text_labels_and_gaps_are_numbered(tmp_path):
    np.savez(tmp_path / "data.npz", X=np.eye(10), y=np.array(["well", "ill"] * 5)[:, None])
    data = load("npz", tmp_path / "data.npz")
    assert (data.labels == 1 - data.inputs.argmax(1) % 2).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"inputs": np.eye(10)}, "needs the arrays x and y"),
        ({"x": np.eye(10), "y": np.arange(9)}, "one label each"),
        ({"x": np.eye(10), "y": np.arange(10) / 3}, "fractions"),
        ({"x": np.eye(10), "y": np.zeros(10)}, "only one class"),
        ({"x": np.eye(10) * np.nan, "y": np.arange(10) % 2}, "holds NaN"),
        ({"x": np.eye(10), "y": np.arange(10).astype(object)}, "cannot read"),
        ({"x_train": np.eye(2), "y_train": [0, 1], "x_test": np.eye(2), "y_test": [0, 7]}, "test label 7"),
    ],
)
def test_bad_data_is_refused_with_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(simeon.SimeonError, match=message):
        load("npz", tmp_path / "data.npz")
