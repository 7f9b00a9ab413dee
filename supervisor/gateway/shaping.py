"""Changes a request as its unit's config says: its model, `params`, and what the guard needs."""

from dataclasses import replace

import msgspec
from yarl import URL

from supervisor.core.spec import Params, UnitSpec
from supervisor.gateway.call import Call, form_field
from supervisor.gateway.dialects import Form, limit_in
from supervisor.gateway.usage import Json


def shaped(call: Call, spec: UnitSpec) -> Call:
    dialect, model = call.dialect, spec.model or (spec.name if spec.kind == "remote" else None)
    if model and "model" in call.request.query:
        call = replace(call, target=URL(call.target, encoded=True).update_query(model=model).raw_path_qs)
    if isinstance(dialect, Form) and call.request.content_type != "application/json":
        if model and (place := form_field(call.request, call.body, "model")):
            return replace(call, body=call.body[: place.start] + model.encode() + call.body[place.stop :])
        return call
    if dialect is None:
        return call
    layers = [params for params in (spec.params, spec.alias_params.get(call.head.model or "")) if params]
    layers += [Params(set={"model": model})] if model and model != call.head.model else []
    guarded = bool(dialect.limit_keys and (spec.max_tokens or spec.is_watched))
    if not (layers or guarded):
        return call
    request = _with_params(call.fields(), layers)
    is_capped = bool(guarded and spec.max_tokens and _cap(request, dialect.limit_keys, spec.max_tokens))
    # A reply that comes whole cannot be watched, and nothing of it can be had before its end.
    must_assemble = guarded and not call.is_streaming and spec.is_watched
    wanted_fields = request.pop("response_fields", None) if must_assemble else None
    if must_assemble:
        request |= {"stream": True} | dialect.asks_for_usage
    return replace(
        call,
        body=msgspec.json.encode(request),
        is_capped=is_capped,
        mend=dialect.mend_for_cap(spec.max_tokens) if spec.max_tokens and is_capped else None,
        must_assemble=must_assemble,
        wanted_fields=wanted_fields,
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
        if isinstance(value, dict) and isinstance(under.get(key), dict):
            merged[key] = _merged(under[key], value)
        elif value is not None or key not in under:
            merged[key] = value
    return merged


def _cap(request: Json, keys: tuple[str, ...], cap: int) -> bool:
    """Returns whether the cap is lower than what the client asked for."""
    given = [key for key in keys if key in request] or [keys[-1]]
    over = [key for key in given if (asked := limit_in(request, key)) is None or asked > cap]
    request.update(dict.fromkeys(over, cap))
    return over == given
