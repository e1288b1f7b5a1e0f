"""A party whose store is on its own disk."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simeon.errors import FileError
from simeon.storage import Format, checksum, from_unchecked, nest, replacing, unnest
from simeon.transport.messages import Head, Message, Party
from simeon.transport.payloads import digest
from simeon.types import Array

STATE = Format("party state", 2, migrations={1: from_unchecked()})
_LARGE_BYTES = 1 << 20  # from which an array has a file of its own: written once, and mapped when read


def _has_changed(store: dict[str, Array], before: dict[str, Array]) -> bool:
    """Return whether a step added, removed or replaced any array."""
    return store.keys() != before.keys() or any(store[key] is not before[key] for key in store)


class DurableParty:
    """Runs a party on a store that is kept in `folder`.

    A step that changes the store is saved with its replies, all or nothing, before they leave. Asked the
    same again, as after the coordinator's restart, the party sends the same replies and changes nothing.
    """

    def __init__(self, party: Party, folder: Path, terms: str = "") -> None:
        """`terms` names all else that the replies depend on. Those made under others are never sent again."""
        self._terms = terms
        self._party = party
        self._folder = folder
        self._index = folder / "index.safetensors"

    def __call__(self, message: Message) -> Sequence[Message]:
        """Take one step, and return the replies. Raises a FileError if the stored state is damaged."""
        header, arrays = self._load()
        request_digest = digest(self._terms, message.head, message.tensors).hex()
        if header.get("asked") == request_digest:
            heads: list[Head] = header["answers"]
            return [Message(*head, unnest(str(index), arrays)) for index, head in enumerate(heads)]

        before = unnest("store", arrays)
        store = dict(before)
        file_by_array_id = {id(arrays[key]): file for key, file in header["files"].items()}
        try:
            replies = list(self._party(store, message))
        except Exception:
            # A refusal uses the step up too, or the coordinator could ask until it had the answer.
            if _has_changed(store, before):
                self._save({"asked": None, "answers": []}, nest("store", store), file_by_array_id)
            raise
        if _has_changed(store, before):
            new_header = {"asked": request_digest, "answers": [reply.head for reply in replies]}
            new_arrays = nest("store", store)
            for index, reply in enumerate(replies):
                new_arrays |= nest(str(index), reply.tensors)
            self._save(new_header, new_arrays, file_by_array_id)
        return replies

    def _load(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the stored header and all arrays, large and small."""
        if not self._index.exists():
            return {"files": {}}, {}
        header, arrays = STATE.load(self._index)
        for key, file in header["files"].items():
            arrays[key] = self._map_file(key, file)
        return header, arrays

    def _map_file(self, key: str, file: str) -> Array:
        """Map a large array into memory. Its file's name ends in its checksum, unless it is of version 1."""
        try:
            array = np.asarray(np.load(self._folder / file, "r"))
        except (OSError, ValueError, EOFError) as error:
            raise FileError(f"the state in {self._folder} is damaged: {error}") from error
        expected = Path(file).stem.partition("-")[2]
        # A holder has every site's upload for eight steps of one round, and must not read them all at each.
        if expected and not key.startswith("store/round/") and expected != checksum({}, {"": array}):
            raise FileError(f"the state in {self._folder} is damaged: {file} does not match its checksum")
        return array

    def _write_file(self, array: Array) -> str:
        """Write a large array to a new file, and return the file's name."""
        name = f"{secrets.token_hex(8)}-{checksum({}, {'': array})}.npy"
        with replacing(self._folder / name) as scratch, scratch.open("wb") as file:
            np.save(file, array)
        return name

    def _save(
        self, header: dict[str, Any], arrays: dict[str, Array], file_by_array_id: dict[int, str]
    ) -> None:
        """Write the large arrays that have no file yet and then the index, and delete all other files."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        files = {}
        small_arrays = {}
        for key, array in arrays.items():
            if array.nbytes < _LARGE_BYTES or array.dtype.kind == "V":
                small_arrays[key] = array
                continue
            if id(array) not in file_by_array_id:
                file_by_array_id[id(array)] = self._write_file(array)
            files[key] = file_by_array_id[id(array)]
        STATE.save(self._index, header | {"files": files}, small_arrays)
        in_use = {self._index, *(self._folder / file for file in files.values())}
        for path in set(self._folder.iterdir()) - in_use:
            path.unlink()
