import re
from unittest.mock import MagicMock

import pytest
from jsonschema import Draft202012Validator, ValidationError

from supervisor.control.app import applications
from tests.runtime.test_sharing import SMALL
from tests.support.daemon import wait_for

JSON = "application/json"


def control_operations(document):
    return {
        operation["operationId"]: (verb.upper(), path, operation)
        for path, verbs in document["paths"].items()
        for verb, operation in verbs.items()
        if path.startswith("/control")
    }


def routed_control_operations():
    supervisor = MagicMock()  # only to build the router, which a running daemon does not show
    supervisor.config.server.listen, supervisor.config.units = "127.0.0.1:0", {}
    routes = applications(supervisor, MagicMock(), MagicMock())[0].router.routes()
    found = {(route.method, route.resource.canonical) for route in routes if route.method != "HEAD"}
    return {(verb, path) for verb, path in found if path.startswith("/control")}


class Caller:
    """Knows the daemon from its document alone, and holds both what it sends and what it gets to that."""

    def __init__(self, daemon):
        self.daemon, self.document = daemon, daemon.get("/openapi.json").json
        self.operations, self.succeeded = control_operations(self.document), set()

    def check(self, value, holder):
        schema = holder["content"][JSON]["schema"] | {"components": self.document["components"]}
        Draft202012Validator(schema).validate(value)

    def __call__(self, operation_id, expect=200, body=None, **parameters):
        verb, path, operation = self.operations[operation_id]
        declared = {parameter["name"]: parameter for parameter in operation["parameters"]}
        for name, value in parameters.items():
            Draft202012Validator(declared[name]["schema"]).validate(value)
        if body:
            self.check(body, operation["requestBody"])
        query = "&".join(f"{name}={value}" for name, value in parameters.items() if declared[name]["in"] == "query")
        reply = self.daemon.request(verb, f"{path.format(**parameters)}?{query}", body)
        assert reply.status == expect, reply.body
        if expect == 200:
            self.check(reply.json, operation["responses"]["200"])
            self.succeeded.add(operation_id)
        else:
            self.check(reply.json, self.document["components"]["responses"]["Error"])
        return reply.json


def test_every_control_operation_answers_as_documented(serve, simgpu):
    daemon = serve({"a": SMALL}, simgpu(280))
    call = Caller(daemon)
    assert call("swap_unit", name="a", body={"hold": "1h"})["hold_seconds"] > 3000
    call("take_lease", 409)
    assert daemon.chat("a").status == 200
    with daemon.busy("a"):
        call("cancel_request", request_id=call("list_requests")["requests"][0]["id"])
    for action in ("restart", "stop", "start", "sleep", "reset"):
        call(f"{action}_unit", name="a", body={"force": True, "hold": None})
    lease = call("take_lease", body={"memory": "50MiB", "ttl": 600, "note": "job"})
    assert call("renew_lease", lease_id=lease["id"], body={"ttl": "1h"})["ttl_seconds"] == 3600
    assert call("get_status")["leases"]
    call("release_lease", lease_id=lease["id"])
    wait_for(lambda: call("get_report", since="1h", by="profile")["groups"])
    assert call("get_timeline", since="10m")["requests"]
    assert call("list_past_requests", since="10m", order="longest", limit=1)["requests"]
    assert call("get_evictions")["evictions"] == [{"unit": "a", "evicts": [], "blocked_by": None}]
    assert call("get_logs", name="a", lines=5)["lines"]
    for name in ("get_plan", "get_advice", "reload_config", "sleep_all", "get_cache", "clear_cache", "stop_all"):
        call(name)
    events = call("list_events")
    assert {"state", "request", "lease", "perf"} <= {event["type"] for event in events["events"]}
    assert call.succeeded == set(call.operations)

    call("swap_unit", 404, name="nobody")
    call("renew_lease", 404, lease_id=lease["id"])
    call("get_report", 400, since="soon")
    del events["events"][0]["time"]
    with pytest.raises(ValidationError):
        call.check(events, call.operations["list_events"][2]["responses"]["200"])


def test_any_key_reads_a_document_that_describes_every_control_route(serve):
    daemon = serve({"a": SMALL}, server={"api_keys": ["user"], "admin_keys": ["admin"]})
    assert daemon.get("/openapi.json").status == 401
    document = daemon.get("/openapi.json", {"x-api-key": "user"}).json
    operations = control_operations(document).values()
    assert {(verb, path) for verb, path, _ in operations} == routed_control_operations()
    for verb, path, operation in operations:
        assert operation["description"]
        in_path = [parameter["name"] for parameter in operation["parameters"] if parameter["in"] == "path"]
        assert in_path == re.findall(r"{(\w+)}", path)
        assert daemon.request(verb, re.sub(r"{\w+}", "a", path), None, {"x-api-key": "user"}).status == 403
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    assert "post" in document["paths"]["/v1/chat/completions"]
