"""The APIs that generate no text: embeddings, reranking, tokenizing, audio and images."""

import msgspec

from supervisor.core.fallback import PromptSize
from supervisor.gateway.apis.base import Api, text_size


class Embedding(Api):
    def request_for_server(self, target: str, body: bytes) -> tuple[str, bytes]:
        self.prompt_size(body)  # raises for input that cannot be read
        return target, body

    def prompt_size(self, body: bytes) -> PromptSize:
        """Of the longest input, with the query of a reranking."""
        request = msgspec.json.decode(body, type=dict)
        inputs = next(filter(None, map(request.get, ("input", "content", "documents", "texts"))), "")
        is_batch = isinstance(inputs, list) and not isinstance(inputs[0], int)
        longest = max(map(_size, inputs if is_batch else [inputs]), key=lambda size: size.most_tokens)
        query = _size(request.get("query"))
        fewest, most = longest.fewest_tokens + query.fewest_tokens, longest.most_tokens + query.most_tokens
        return PromptSize(fewest, most, needs_one_ubatch=True)


def _size(text_or_tokens: object) -> PromptSize:
    if isinstance(text_or_tokens, list):
        return PromptSize(len(text_or_tokens), len(text_or_tokens))
    return text_size(text_or_tokens.encode() if isinstance(text_or_tokens, str) else b"")


class Upload(Api):
    is_form = True

    def prompt_size(self, body: bytes) -> PromptSize:
        return PromptSize()


_PATHS = {
    Embedding(): "/v1/embeddings /embeddings /embedding /v1/rerank /v1/reranking /rerank /reranking",
    Api(): "/tokenize /detokenize /apply-template /v1/audio/speech /v1/images/generations",
    Upload(): "/v1/audio/transcriptions /v1/audio/translations /v1/images/edits /v1/images/variations",
}
ROUTES = {path: api for api, paths in _PATHS.items() for path in paths.split()}
