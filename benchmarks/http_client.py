"""A server process, and a client for it that is cheap enough to share its two cores."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import time
from pathlib import Path


class Connection:
    """HTTP/1.1, kept alive. `status` is that of the last reply."""

    @classmethod
    async def to(cls, port):
        self = cls()
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port, limit=2**26)
        return self

    def close(self):
        self.writer.transport.abort()

    def send(self, path, body=None, length=None):
        """`length` may promise more than the body has."""
        data = (
            body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        )
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"Content-Type: application/json\r\nContent-Length: {length or len(data)}\r\n\r\n"
        )
        self.writer.write(head.encode() + data)

    async def parts(self):
        """Of the reply's body, as they come."""
        head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        self.status = int(head.split(b" ", 2)[1])
        if length := re.search(rb"content-length: (\d+)", head):
            yield await self.reader.readexactly(int(length[1]))
            return
        while size := int(await self.reader.readline(), 16):
            yield (await self.reader.readexactly(size + 2))[:-2]
        await self.reader.readline()

    async def ask(self, path, body=None):
        self.send(path, body)
        return b"".join([part async for part in self.parts()])

    async def stream(self, path, body):
        """The text of a streamed chat or completion, and when each of its pieces came."""
        self.send(path, body | {"stream": True})
        text, times = "", []
        async for part in self.parts():
            for data in re.findall(rb"^data: (\{.*)$", part, re.MULTILINE):
                for choice in json.loads(data)["choices"]:
                    if piece := choice.get("text") or choice.get("delta", {}).get("content"):
                        text += piece
                        times.append(time.perf_counter())
        return text, times


@contextlib.asynccontextmanager
async def connected(port):
    with contextlib.closing(await Connection.to(port)) as connection:
        yield connection


@contextlib.asynccontextmanager
async def started(*command, **options):
    """A server's process and port, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)], **options) as process:
        try:
            while not await _is_ready(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} has ended.")
                await asyncio.sleep(0.01)
            yield process, port
        finally:
            process.terminate()


async def _is_ready(port):
    with contextlib.suppress(OSError, EOFError):
        async with connected(port) as connection:
            await connection.ask("/health")
            return connection.status == 200
    return False


def resident_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1000
