"""A lock lets one writer at a time read and replace a file."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from simeon.errors import FileError
from simeon.storage import locked, write_text


def test_no_update_is_lost_whichever_link_names_the_file(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")
    link = tmp_path / "link"
    link.symlink_to(counter)

    def increment(path):
        with locked(path):
            count = int(path.read_text())
            time.sleep(0.01)
            write_text(path, str(count + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment, [counter, link] * 3))
    assert counter.read_text() == "6"


def test_a_lock_makes_no_folder(tmp_path):
    with pytest.raises(FileError, match="its folder is missing"), locked(tmp_path / "misspelt" / "ledger"):
        pass
    assert not list(tmp_path.iterdir())
