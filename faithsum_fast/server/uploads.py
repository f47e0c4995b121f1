"""Takes the text out of an uploaded file in a process of its own, so that a bad file can harm only its own request."""

import asyncio
import io
import json
import resource
import sys
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.content import FileText
from faithsum_fast.formats.documents import cannot_read, read_named

READERS = 2  # at once
READER_BYTES = 256 * 2**20  # of memory, for each
READER_SECONDS = 60


class Uploads:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(READERS)

    async def text_of(self, name: str, content: bytes, encoding: str) -> FileText:
        pipe, asked = asyncio.subprocess.PIPE, json.dumps([name, encoding]).encode() + b"\n" + content
        async with self._turns:
            # Its own process group keeps it from the Ctrl-C that asks the server to finish.
            reader = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__,
                stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL, process_group=0,
            )  # fmt: skip
            try:
                async with asyncio.timeout(READER_SECONDS):
                    output, _ = await reader.communicate(asked)
            except TimeoutError:
                raise FaithsumError(f"cannot read {name}: it takes over {READER_SECONDS} seconds") from None
            finally:
                if reader.returncode is None:
                    reader.kill()
        if reader.returncode:
            raise FaithsumError(f"cannot read {name}: it is damaged, or takes over {READER_BYTES >> 20} MiB to read")
        if "error" in (found := json.loads(output)):
            raise FaithsumError(found["error"])
        vars(text := FileText(found.pop("text"))).update(found)
        return text


def _read_standard_input() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (READER_BYTES, READER_BYTES))
    name, encoding = json.loads(sys.stdin.buffer.readline())
    stream: Any = io.BufferedReader(io.BytesIO(sys.stdin.buffer.read()))
    try:
        text = read_named(stream, name, encoding, "send each row as a request of its own")
        found = {"text": text, **vars(text)}
    except (OSError, FaithsumError, UnicodeError) as error:
        found = {"error": cannot_read(name, error, encoding).replace("--encoding", "`encoding`")}
    except LookupError:
        found = {"error": f"unknown encoding {encoding!r}"}
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    _read_standard_input()
