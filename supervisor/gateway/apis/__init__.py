"""The inference APIs, one module each."""

from supervisor.gateway.apis import anthropic, llama_cpp, openai, responses, without_text

ROUTES = anthropic.ROUTES | openai.ROUTES | responses.ROUTES | llama_cpp.ROUTES | without_text.ROUTES
