"""A party whose store is on its own disk."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from simeon.errors import FileError
from simeon.storage import Format, checksum, from_unchecked, nest, replacing, unnest
from simeon.transport.messages import Head, Message, Party
from simeon.transport.payloads import digest
from simeon.types import Array

STATE = Format("party state", 2, migrations={1: from_unchecked()})
_LARGE = 1 << 20  # bytes, from which an array has a file of its own: written once, and mapped when read


def _differ(store: dict[str, Array], before: dict[str, Array]) -> bool:
    return store.keys() != before.keys() or any(store[key] is not before[key] for key in store)


class DurableParty:
    """A step that changes the store is saved with its answers, all or nothing, before they leave.

    Asked the same again, as after the coordinator's restart, it sends the same answers and changes nothing.
    """

    def __init__(self, party: Party, folder: Path) -> None:
        self._party, self._folder, self._index = party, folder, folder / "index.safetensors"

    def __call__(self, message: Message) -> Sequence[Message]:
        header, arrays = STATE.load(self._index) if self._index.exists() else ({"files": {}}, {})
        arrays |= {key: self._mapped(key, file) for key, file in header["files"].items()}
        asked = digest(message.head, message.tensors).hex()
        if header.get("asked") == asked:
            heads: list[Head] = header["answers"]
            return [Message(*head, unnest(str(i), arrays)) for i, head in enumerate(heads)]
        before = unnest("store", arrays)
        store = dict(before)
        written = {id(arrays[key]): file for key, file in header["files"].items()}
        try:
            answers = list(self._party(store, message))
        except Exception:
            # A refusal uses the step up too, or the coordinator could ask until it had the answer.
            if _differ(store, before):
                self._save({"asked": None, "answers": []}, nest("store", store), written)
            raise
        if _differ(store, before):
            changed = nest("store", store)
            for i, answer in enumerate(answers):
                changed |= nest(str(i), answer.tensors)
            self._save({"asked": asked, "answers": [answer.head for answer in answers]}, changed, written)
        return answers

    def _mapped(self, key: str, file: str) -> Array:
        """A large array. Its file's name ends in its checksum, unless it is of version 1."""
        try:
            array = np.asarray(np.load(self._folder / file, "r"))
        except (OSError, ValueError, EOFError) as error:
            raise FileError(f"the state in {self._folder} is damaged: {error}") from error
        expected = Path(file).stem.partition("-")[2]
        # A holder has every site's upload for eight steps of one round, and must not read them all at each.
        if expected and not key.startswith("store/round/") and expected != checksum({}, {"": array}):
            raise FileError(f"the state in {self._folder} is damaged: {file} does not match its checksum")
        return array

    def _save(self, header: dict[str, object], arrays: dict[str, Array], written: dict[int, str]) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        files = {}
        for key, array in arrays.items():
            if array.nbytes >= _LARGE and array.dtype.kind != "V":
                if id(array) not in written:
                    written[id(array)] = f"{secrets.token_hex(8)}-{checksum({}, {'': array})}.npy"
                    with replacing(self._folder / written[id(array)]) as scratch, scratch.open("wb") as file:
                        np.save(file, array)
                files[key] = written[id(array)]
        STATE.save(
            self._index, header | {"files": files}, {k: a for k, a in arrays.items() if k not in files}
        )
        for path in set(self._folder.iterdir()) - {self._index, *map(self._folder.joinpath, files.values())}:
            path.unlink()
