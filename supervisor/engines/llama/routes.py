"""What each of llama-server's routes means for its unit."""

from supervisor.engines.base import Access

MODEL_ROUTES = (
    "/completion", "/completions", "/infill", "/messages", "/responses", "/transcriptions",
    "/embedding", "/embeddings", "/rerank", "/reranking",
)  # fmt: skip
"""How the paths end that need llama-server's model thread. Its HTTP threads answer the others by themselves."""


def access_to(method: str, path: str) -> Access:
    opens_its_page = path in ("/", "/index.html")
    return Access.PASSIVE if method in ("GET", "HEAD") and not opens_its_page else Access.WORK
