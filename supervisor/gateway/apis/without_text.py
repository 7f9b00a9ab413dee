"""The APIs that generate no text: embeddings, reranking, tokenizing, audio and images."""

import msgspec
from msgspec import Raw

from supervisor.core.fallback import PromptSize
from supervisor.gateway.apis.base import Api, text_size, with_and_without_v1
from supervisor.gateway.json_parts import Body, fields_of, first_elements, is_token_id, starts_with, windows


class _Inputs(msgspec.Struct):
    input: Raw = Raw()
    content: Raw = Raw()
    documents: Raw = Raw()
    texts: Raw = Raw()
    query: Raw = Raw()


class Embedding(Api):
    batch_keys = ("input", "content", "documents", "texts")
    only_reads = True

    def request_for_server(self, target: str, body: Body) -> tuple[str, Body]:
        fields_of(body)  # raises for short input that cannot be read, which the server would answer with a 500
        return target, body

    def prompt_size(self, body: Body) -> PromptSize:
        """Of the longest input, with the query of a reranking."""
        request = msgspec.json.decode(body, type=_Inputs)
        inputs = (request.input, request.content, request.documents, request.texts)
        sizes = (_size(each) for given in inputs for each in _batch(given))
        longest, query = max(sizes, key=lambda size: size.most_tokens), _size(request.query)
        fewest, most = longest.fewest_tokens + query.fewest_tokens, longest.most_tokens + query.most_tokens
        return PromptSize(fewest, most, needs_one_ubatch=True)


def _batch(given: Raw) -> list[Raw]:
    elements = first_elements(given)
    return elements if elements and not is_token_id(elements[0]) else [given]


def _size(text_or_tokens: Raw) -> PromptSize:
    if starts_with(text_or_tokens, b"["):
        tokens = 1 + sum(bytes(window).count(b",") for window in windows(text_or_tokens))
        return PromptSize(tokens, tokens)
    return text_size(memoryview(text_or_tokens)[1:-1]) if starts_with(text_or_tokens, b'"') else PromptSize()


class Upload(Api):
    is_form = True

    def prompt_size(self, body: Body) -> PromptSize:
        return PromptSize()


ROUTES: dict[str, Api] = {
    **with_and_without_v1(dict.fromkeys(("/embeddings", "/rerank", "/reranking"), Embedding())),
    **with_and_without_v1({"/audio/speech": Api(), "/audio/transcriptions": Upload()}),
    "/embedding": Embedding(),
    **dict.fromkeys(("/tokenize", "/detokenize", "/tts", "/v1/systemone", "/v1/images/generations"), Api()),
    **dict.fromkeys(("/v1/audio/translations", "/v1/images/edits", "/v1/images/variations"), Upload()),
}
