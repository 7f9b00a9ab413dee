"""Changes a request as its unit's config says: its model, its `params`, and what guards and pauses need."""

from dataclasses import replace

from aiohttp import web
from msgspec import Raw
from yarl import URL

from supervisor.core.spec import Params, UnitSpec
from supervisor.engines.base import Engine, OwnRoute
from supervisor.gateway.apis.base import Api, limit_in
from supervisor.gateway.apis.usage import Json
from supervisor.gateway.json_parts import Piece, encoded, opened, starts_with
from supervisor.gateway.request import ClientRequest, as_bad_json, form_delimiter, form_field, normal_path


def shaped(request: ClientRequest, spec: UnitSpec, engine: Engine, *, may_be_paused: bool) -> ClientRequest:
    api = request.api
    may_refuse_the_name = request.stand_in and engine.serves_any_api
    model = spec.model or (spec.name if engine.is_remote or may_refuse_the_name else None)
    if model and "model" in request.http.query:
        request = replace(request, target=URL(request.target, encoded=True).update_query(model=model).raw_path_qs)
    if api is None:
        return request
    if request.has_form_for(api):
        return _shaped_form(request, model, engine.own_route(normal_path(request.path)))
    layers = [
        params
        for params in (spec.params, spec.alias_params.get(request.stand_in or request.head.model or ""))
        if params
    ]
    layers += [Params(set={"model": model})] if model and model != request.head.model else []
    # A reply that comes whole cannot be watched, and nothing of it can be had before its end.
    # It also repeats the start of an answer that the client gave, which a translated API must not.
    needs_events = api.is_translated or spec.has_stream_guard or (may_be_paused and engine.stops_on_hang_up)
    needs_stream = bool(api.builder) and needs_events and not request.is_streaming
    if not (layers or needs_stream or (api.builder and spec.max_tokens)):
        return request
    with as_bad_json():
        return _with_fields(request, api, spec, _with_params(request.fields(), layers), needs_stream=needs_stream)


def _shaped_form(request: ClientRequest, model: str | None, route: OwnRoute | None) -> ClientRequest:
    http, body, view = request.http, request.body, memoryview(request.body)
    start = max(body.find(form_delimiter(http)), 0) if route else 0  # a preamble would join the last added value
    pieces: list[Piece] = [view[start:]]
    if model and (place := form_field(http, body, "model")):
        pieces = [view[start : place.start], model.encode(), view[place.stop :]]
    if route:
        added = {name: value for name, value in route.form_fields.items() if not form_field(http, body, name)}
        pieces = [*(_form_part(http, name, value) for name, value in added.items()), *pieces]
        request = replace(request, target=route.path, client_path=request.path)
    return replace(request, shaped_pieces=pieces)


def _form_part(http: web.Request, name: str, value: str) -> bytes:
    return form_delimiter(http) + f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'.encode()


def _with_fields(
    request: ClientRequest, api: Api, spec: UnitSpec, fields: Json, *, needs_stream: bool
) -> ClientRequest:
    if api.builder and spec.max_tokens and _cap(fields, api.limit_keys, spec.max_tokens):
        request = replace(request, is_capped=True, rewrite=api.rewrite_at_limit(spec.max_tokens))
    is_refused_as_stream = fields.get("tools") and fields.get("logprobs")
    if needs_stream and (spec.has_stream_guard or not is_refused_as_stream):
        request = replace(request, finish_whole_reply=api.ask_for_stream(fields))
    return replace(
        request, head=request.head.with_slot_options(fields), shaped_fields=fields, shaped_pieces=encoded(fields)
    )


def _with_params(request: Json, layers: list[Params]) -> Json:
    """An alias's layer comes last, and wins over the unit's."""
    stripped = {key for params in layers for key in params.strip}
    request = {key: value for key, value in request.items() if key not in stripped}
    for params in reversed(layers):
        request = _merged(params.default, request)
    for params in layers:
        request = _merged(request, params.set)
    return request


def _merged(under: Json, over: Json) -> Json:
    """Tables such as `chat_template_kwargs` are merged key by key. A null is no choice, and hides nothing."""
    merged = dict(under)
    for key, value in over.items():
        if _is_table(value) and _is_table(under.get(key)):
            merged[key] = _merged(opened(under[key]), opened(value))
        elif value is not None or key not in under:
            merged[key] = value
    return merged


def _is_table(value: object) -> bool:
    return starts_with(value, b"{") if isinstance(value, Raw) else isinstance(value, dict)


def _cap(request: Json, keys: tuple[str, ...], cap: int) -> bool:
    """Returns whether the cap is lower than what the client asked for."""
    given = [key for key in keys if key in request] or [keys[-1]]
    over = [key for key in given if (asked := limit_in(request, key)) is None or asked > cap]
    request.update(dict.fromkeys(over, cap))
    return over == given
