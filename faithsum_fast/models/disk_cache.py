"""The folder that keeps what is slow to make of a model: its packed weights, and its config and tokenizer."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock
from huggingface_hub import constants

from faithsum_fast.models.packed_file import DamagedFileError, PackedWriter, read_packed
from faithsum_fast.models.snapshot import Snapshot
from faithsum_fast.models.weights import Weights

FORMAT = 1  # of all files here, and of a description's fields. It goes into their names, so other formats are stale
VARIABLE = "FAITHSUM_CACHE"
SPARE_BYTES = 2**28  # of the disk, which the cache leaves free
WAIT_SECONDS = 900  # for another process that is packing the same model
SOURCE, LOCK, PARTIAL = "faithsum-source.json", "lock", "partial"

_log = logging.getLogger("faithsum_fast")


def cache_root() -> Path | None:
    """None if the cache is turned off."""
    given = os.environ.get(VARIABLE, "")
    if given.lower() in ("off", "0", "false", "no"):
        return None
    return Path(given).expanduser() if given else Path(constants.HF_ASSETS_CACHE) / "faithsum_fast" / "models"


class CachedModel(NamedTuple):
    folder: Path
    source: str  # a hub name or a folder's absolute path
    revision: str | None

    def packed(self) -> dict[str, int]:
        """The bytes of each file of weights, by its dtype and instruction set."""
        sizes = {}
        for path in sorted(self.folder.glob("*.weights")):
            with suppress(OSError):  # another process may be replacing it
                sizes[" for ".join(path.name.split(".")[:2])] = path.stat().st_size
        return sizes


def cached_models(root: Path) -> Iterator[CachedModel]:
    for path in sorted(root.glob(f"*/{SOURCE}")):
        try:
            model = CachedModel(path.parent, **json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            continue
        yield model


def _digest(value: Any, version: int | None = FORMAT) -> str:
    return hashlib.sha256(json.dumps([version, value]).encode()).hexdigest()[:16]


class DiskCache:
    """Owns one model's folder in the cache. Readers take no lock, since a file only ever appears whole.

    A failure to write is never an error: it gives one warning, and the cache is left alone from then on.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        root, self._name = cache_root(), snapshot.name
        source = snapshot.name if snapshot.commit else str(snapshot.folder)
        self._source = {"source": source, "revision": None if snapshot.revision == "main" else snapshot.revision}
        label = re.sub(r"[^\w.-]", "_", Path(source).name)[:60]
        self._folder = root / f"{label}-{_digest(self._source, version=None)}" if root else None

    def read_description(self, key: Any) -> Any:
        """What `write_description` was given under this key, or None."""
        if self._folder is None:
            return None
        try:
            checksum, _, text = (self._folder / f"{_digest(key)}.description").read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(text) if hashlib.sha256(text).hexdigest().encode() == checksum else None

    def write_description(self, key: Any, description: Any) -> None:
        if (folder := self._folder) is None:
            return
        text = json.dumps(description).encode()
        try:
            with self._locked(folder):
                for stale in folder.glob("*.description"):
                    stale.unlink()
                with _new_file(folder / f"{_digest(key)}.description") as file:
                    file.write(hashlib.sha256(text).hexdigest().encode() + b"\n" + text)
        except OSError as error:
            self._give_up(error)

    def weights(
        self, kind: str, packing: Any, key: Any, size: int, write: Callable[[PackedWriter], None]
    ) -> tuple[Weights, str] | None:
        """Mapped weights and their fingerprint, made by `write` if need be. None if the cache cannot be used.

        `kind` is "dtype.instruction set", and `packing` whatever else decides the bytes of that kind. `key` stands
        for the checkpoint, and files of any other key are stale. `size` is about how many bytes will be written.
        """
        if (folder := self._folder) is None:
            return None
        path = folder / f"{kind}.{_digest(packing)}.{_digest(key)}.weights"
        with suppress(OSError, DamagedFileError):
            return read_packed(path)
        try:
            with self._locked(folder):
                try:
                    return read_packed(path)  # another process may have written it while we waited
                except DamagedFileError as error:
                    _log.warning("The packed weights in %s are damaged (%s). Packing them again.", path, error)
                except FileNotFoundError:
                    pass
                for old in folder.glob("*.weights"):
                    if old.name.startswith(f"{kind}.") or old.suffixes[-2:] != path.suffixes[-2:]:
                        old.unlink()
                if (free := shutil.disk_usage(folder).free) < size + SPARE_BYTES:
                    raise OSError(f"the disk has {free / 2**30:.1f} GiB free, and it takes {size / 2**30:.1f} GiB")
                with _new_file(path) as file:
                    write(PackedWriter(file))
                return read_packed(path)
        except (OSError, DamagedFileError) as error:
            self._give_up(error)
            return None

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK, timeout=WAIT_SECONDS):
            (folder / SOURCE).write_text(json.dumps(self._source), "utf-8")
            for other in cached_models(folder.parent):
                if other.folder != folder:
                    _tidy(other)
            yield

    def _give_up(self, error: Exception) -> None:
        _log.warning(
            "%s cannot be cached in %s, so it will be slow to load each time: %s. Set %s to another folder, or to off.",
            *(self._name, self._folder, error, VARIABLE),
        )
        self._folder = None


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    """The caller holds the lock. There is no fsync, since a checksum finds what a power cut leaves."""
    partial = path.with_name(PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _tidy(model: CachedModel) -> None:
    """Removes what a killed run left unfinished, and everything of a model whose folder is gone."""
    gone = os.path.isabs(model.source) and not os.path.exists(model.source)
    if gone or os.path.exists(model.folder / PARTIAL):
        with suppress(OSError), FileLock(model.folder / LOCK, timeout=0):  # a held lock means that it is in use
            (model.folder / PARTIAL).unlink(missing_ok=True)
            if gone:
                shutil.rmtree(model.folder)
