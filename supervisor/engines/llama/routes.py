"""What each of llama-server's routes means for its unit."""

from supervisor.engines.base import Access

MODEL_ROUTES = (
    "/completion", "/completions", "/infill", "/messages", "/responses", "/transcriptions",
    "/embedding", "/embeddings", "/rerank", "/reranking", "/speech", "/tts", "/systemone", "/realtime",
)  # fmt: skip
"""How the paths end that need llama-server's model thread. Its HTTP threads answer the others by themselves."""


def access_to(method: str, path: str) -> Access:
    """A request to end an answer's reasoning must not wait behind a drain, which waits for that very answer."""
    if method in ("GET", "HEAD"):
        return Access.WORK if path in ("/", "/index.html", "/v1/realtime") else Access.PASSIVE
    return Access.PASSIVE if path == "/v1/chat/completions/control" else Access.WORK
