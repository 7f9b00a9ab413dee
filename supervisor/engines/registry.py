"""Which engine runs which kind of unit."""

from supervisor.core.spec import UnitSpec
from supervisor.engines.base import Engine
from supervisor.engines.comfyui.engine import ComfyEngine
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.remote import RemoteEngine
from supervisor.engines.rpc import RpcEngine
from supervisor.engines.whisper import WhisperEngine

ENGINES: dict[str, type[Engine]] = {
    "llama": LlamaEngine,
    "comfyui": ComfyEngine,
    "whisper": WhisperEngine,
    "generic": Engine,
    "remote": RemoteEngine,
    "rpc": RpcEngine,
}


def engine_for(spec: UnitSpec) -> Engine:
    return ENGINES[spec.kind](spec)
