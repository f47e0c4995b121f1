"""The files of a model at one revision, in a folder, in one GGUF file or on the hub."""

import os
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.loading import loading

SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken")  # the endings of configs and tokenizers


class Snapshot:
    """Owns the choice of commit, which takes one request to the hub, so that all files come from the same one."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.commit: str | None = None  # only a hub model has one
        self.is_gguf = os.path.isfile(name)  # such a file stands for the whole folder
        if self.is_gguf or os.path.isdir(name):
            if revision is not None:
                kind = "file" if self.is_gguf else "folder"
                raise FaithsumError(f"a revision goes with a hub model, and {name} is a {kind}")
            self.folder = Path(name).resolve()
        elif name.lower().endswith(".gguf"):
            raise FaithsumError(f"cannot load the model {name}: there is no such file. Download a GGUF file first")
        else:
            with loading(name):  # with no network, this finds the commit that was downloaded last
                self.folder = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent
            self.commit = self.folder.name

    def fetch(self, file: str) -> Path | None:
        """Downloads the file unless it is here already. Returns None if the model has no such file."""
        if os.path.isabs(file) or ".." in Path(file).parts:
            raise FaithsumError(f"cannot load the model {self.name}: it names {file}, which is outside its folder")
        if (path := self.folder / file).is_file():
            return path
        if self.commit is None or huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit):
            return None  # the hub's cache remembers which files a commit lacks
        with loading(self.name):
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.commit))
            except (EntryNotFoundError, LocalEntryNotFoundError):
                return None

    def small_files(self) -> list[Path]:
        """Those of the config and the tokenizer that are here."""
        if self.is_gguf:
            return [self.folder]
        paths = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        return sorted(path for path in paths if path.suffix in SMALL_FILES and path.is_file())

    def stamp(self, paths: Iterable[Path]) -> list[object]:
        """Changes whenever one of these files does."""
        stamps: list[object] = [self.commit]
        for path in paths:
            status = path.stat()
            # A copy may keep a file's size and modification time, but not its change time. The hub's files are
            # known by their commit, and whole seconds survive being built into a container's image.
            times = int(status.st_mtime) if self.commit else (status.st_mtime_ns, status.st_ctime_ns)
            stamps.append((path.name, status.st_size, times))
        return stamps
