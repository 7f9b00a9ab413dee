"""llama.cpp's RPC worker, which lends its GPUs to a llama-server that has --rpc. It speaks no HTTP."""

import math
import re
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from supervisor.core.spec import PORT, UnitSpec
from supervisor.engines.base import Access, Engine
from supervisor.engines.command import find_program
from supervisor.engines.flags import Flags, flag
from supervisor.host.gpu.visible import ggml_device
from supervisor.host.rpc import is_listening
from supervisor.host.upstream import Upstream

HOST, WORKER_PORT, DEVICE = flag("-H --host"), flag("-p --port"), flag("-d --device")
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", "50052"


class RpcEngine(Engine):
    program: str = "rpc-server"
    serves_any_api = False
    no_inference = "{0} is an RPC worker; ask the llama unit that has it in --rpc"

    @staticmethod
    def config_keys(own: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
        """A worker's work comes from a llama-server and not through us, so it would always look idle."""
        return inherited | {"preload": True, "pinned": True, "idle": math.inf, "unlisted": True} | own

    def __init__(self, spec: UnitSpec) -> None:
        if PORT in " ".join((*spec.command, spec.url or "")):
            raise ValueError(f"an RPC worker needs a fixed port, which its llama-server names in --rpc, and not {PORT}")
        if not spec.url and find_program(spec.command, self.program) is None:
            raise ValueError('it does not run ggml-rpc-server itself, so give its address as url = "http://host:port"')
        super().__init__(spec)
        flags = Flags(self.command.args if self.command.launcher else ())
        own = f"{flags.value(HOST) or DEFAULT_HOST}:{flags.value(WORKER_PORT) or DEFAULT_PORT}"
        self._address = own if self.command.launcher else urlsplit(spec.url or "").netloc
        port = self._address.rpartition(":")[2]
        if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
            raise ValueError(f"{self._address!r} does not end in a port from 1 to 65535")
        gpus = self.traits.gpus
        if gpus != () and (devices := re.findall(r"[^,/]+", ",".join(flags.values(DEVICE)))):
            gpus = tuple(ggml_device(gpus, name) for name in devices if name.upper() != "CPU")
        self.traits = replace(self.traits, worker_address=self._address, gpus=gpus)

    def notes(self, *, has_config_file: bool = True) -> list[str]:
        exposure = f"an RPC worker has no authentication: whoever can reach {self._address} can run code as this user"
        return super().notes() + ([] if self._address.startswith("127.") else [exposure])

    async def is_ready(self, upstream: Upstream) -> bool:
        return await is_listening(self._address)

    def access(self, method: str, path: str) -> Access:
        return Access.FORBIDDEN
