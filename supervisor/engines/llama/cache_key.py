"""What a saved cache is valid for."""

import re
from collections.abc import Callable

from supervisor.engines.base import Engine
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.host.stamps import exact_stamps, fingerprint
from supervisor.host.upstream import dig

IRRELEVANT_TO_CACHE = (
    *(f.CONTEXT, f.BATCH, f.UBATCH, f.THREADS, f.THREADS_BATCH, f.CACHE_RAM, f.FIT, f.FIT_TARGET, *f.PLACEMENT),
    *(f.ALIAS, f.API_KEY, f.VERBOSITY),
)


def cache_key(engine: Engine, flags: LlamaFlags) -> Callable[[object], str]:
    """Stamps the files before the server loads them, and completes the key from its /props afterwards.

    The server takes a cache made with other weights without a word, so nearly every flag and file counts.
    """
    relevant, resolve = flags.without(*IRRELEVANT_TO_CACHE), engine.command.resolve
    variables = sorted(item for item in relevant.env.items() if item[0].startswith("LLAMA_ARG_"))
    words = [part for word in (*relevant.args, *dict(variables).values()) for part in re.split("[,:]", word)]
    files = exact_stamps([*engine.files(), *(resolve(word) for word in words if word.endswith(".gguf"))])

    def with_props(props: object) -> str:
        # With -hf, only the server knows the file.
        downloaded = [] if flags.has(f.MODEL) else exact_stamps([resolve(dig(props, "model_path") or "")])
        return fingerprint(relevant.args, variables, files, downloaded, dig(props, "build_info"))

    return with_props
