import pytest

from tests.support.daemon import Daemon, llama

UNITS = {
    "chat": {"command": llama("-np 1"), "aliases": ["gpt-4o"]},
    "org/model:Q4 é": llama("--api-key private --context-shift"),
    "org": llama("-c 512"),
    "narrow": {"command": llama("-np 1"), "max_requests": 1},
    "embed": llama("--embeddings --pooling mean"),
    "rerank": llama("--reranking"),
}


@pytest.fixture(scope="package")
def daemon(tmp_path_factory):
    shared = Daemon(tmp_path_factory.mktemp("gateway")).configure(UNITS, {"max_body": "1MiB"})
    yield shared.start()
    shared.close()
    assert "Traceback" not in shared.log.read_text()
