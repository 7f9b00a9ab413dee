"""Asks a running product what it offers. Each of `AREAS` answers with words by subject, as `snapshot` keeps them."""

import json
import re
import sqlite3
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.support import tools
from tests.support.daemon import BIN, Daemon, chat_body, llama, wait_for
from tests.support.simgpu import SimGpu

JSON = "application/json"
JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
ADMIN, USER = {"Authorization": "Bearer admin"}, {"x-api-key": "user"}
ORIGIN = {"Origin": "https://chat.example"}
CHAT = "/v1/chat/completions"
PATHS_BESIDE_OPENAPI = (
    *("/", "/ui", "/ui/", "/metrics", "/openapi.json", "/v1/health", "/v1/models/m", "/models", "/props", "/running"),
    *("/unload", "/api/models/unload", "/api/models/unload/m", "/logs", "/logs/stream", "/logs/stream/m"),
)
SOMETIMES_NULL = ("n_ctx_train",)
LABELS_WITH_FIXED_VALUES = ("kind", "state")


class KeyedDaemon(Daemon):
    def open(self, method, path, body=None, headers=None):
        return super().open(method, path, body, ADMIN if headers is None else headers)


@contextmanager
def daemon_with_a_past(folder, env=None):
    """It has served a request, and has a unit that has failed and one that is stopped."""
    gpu = SimGpu(folder / "gpu", 200)
    gpu.switch("hot")  # otherwise it has no temperature, power or utilisation
    daemon = KeyedDaemon(folder / "daemon", gpu.env | (env or {}))
    units = {
        "m": {"command": llama("-ngl 99"), "aliases": ["n"], "title": "M", "description": "M", "max_requests": 64},
        "broken": {"command": llama("--no-such-flag", "missing.gguf"), "gpus": []},
        "off": llama(),
    }
    server = {"api_keys": ["user"], "admin_keys": ["admin"], "allowed_origins": [*ORIGIN.values()], "max_body": "4KiB"}
    with closing(daemon):
        daemon.configure(units, server, gpu={"headroom": "32MiB"}).start()
        assert [daemon.chat(name).status for name in ("broken", "m", "m")] == [503, 200, 200]
        assert daemon.act("off", "stop").status == 200
        wait_for(lambda: daemon.get("/control/report?unit=m").json["requests"])
        yield daemon
        daemon.stop()


def fields_of(subject, value):
    """Of a JSON value and of all that is nested in it."""
    offers = defaultdict(set)

    def walk(place, value):
        if isinstance(value, list):
            for item in value:
                walk(f"{place}[]", item)
        elif isinstance(value, dict):
            for name, item in value.items():
                offers[place].add(name if name in SOMETIMES_NULL else f"{name}:{JSON_TYPES.get(type(item), 'null')}")
                walk(f"{place}.{name}", item)

    walk(f"{subject} $", value)
    return offers


def alternatives(schema, document):
    """The names of schemas are left behind, since no reply carries them."""
    if "$ref" in schema:
        return alternatives(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]], document)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return [each for choice in choices for each in alternatives(choice, document)]
    return [schema]


def types_of(schema, document):
    def own(choice):
        kind = choice.get("type") or [JSON_TYPES[type(value)] for value in choice.get("enum", ())] or "any"
        if kind == "array" and choice.get("items"):
            return [f"[{'|'.join(types_of(choice['items'], document))}]"]
        return kind if isinstance(kind, list) else [kind]

    return sorted({kind for choice in alternatives(schema, document) for kind in own(choice)})


def values_of(schema, document):
    return [value for choice in alternatives(schema, document) for value in choice.get("enum", ())]


def arguments_of(schemas, document=None):
    """A word for each type, because an argument may come to take more of them. A reply's field may not."""
    return [
        *(f"{name}:{kind}" for name, schema in schemas.items() for kind in types_of(schema, document)),
        *(f"{name}={value}" for name, schema in schemas.items() for value in values_of(schema, document)),
    ]


def described_fields(place, schema, document):
    offers = {}
    for choice in alternatives(schema, document):
        if choice.get("items"):
            offers |= described_fields(f"{place}[]", choice["items"], document)
        fields = choice.get("properties", {})
        tags = values_of(fields.get("type", {}), document)
        here = f"{place}({tags[0]})" if len(tags) == 1 else place
        for name, field in fields.items():
            words = offers.setdefault(here, [])
            words.append(f"{name}:{'|'.join(types_of(field, document))}")
            words += (f"{name}={value}" for value in values_of(field, document))
            offers |= described_fields(f"{here}.{name}", field, document)
    return offers


def operations(document):
    for path, verbs in document["paths"].items():
        for verb, operation in verbs.items():
            if path.startswith("/control"):
                yield f"{verb.upper()} {re.sub(r'{.*?}', '*', path)}", operation


def routes(daemon):
    """No route takes PATCH, so each names its methods and does nothing."""
    described = [re.sub(r"{.*?}", "1", path) for path in daemon.get("/openapi.json").json["paths"]]
    allowed = {path: daemon.request("PATCH", path).headers["Allow"] for path in (*described, *PATHS_BESIDE_OPENAPI)}
    return {path: methods.split(",") for path, methods in allowed.items() if methods}


def control_arguments(daemon):
    document, offers = daemon.get("/openapi.json").json, {}
    for subject, operation in operations(document):
        body = operation.get("requestBody", {}).get("content", {}).get(JSON, {}).get("schema", {})
        query = {each["name"]: each["schema"] for each in operation["parameters"] if each["in"] == "query"}
        arguments = arguments_of(query | body.get("properties", {}), document)
        offers[subject] = [f"operationId={operation['operationId']}", *arguments]
    return offers


def control_replies(daemon):
    document, offers = daemon.get("/openapi.json").json, {}
    for subject, operation in operations(document):
        offers |= described_fields(f"{subject} $", operation["responses"]["200"]["content"][JSON]["schema"], document)
    return offers


def other_replies(daemon):
    assert daemon.act("m", "sleep").status == 200
    offers = fields_of("GET /props, asleep", {"is_sleeping": daemon.get("/props?model=m").json.get("is_sleeping")})
    offers |= fields_of("POST /api/models/unload", daemon.post("/api/models/unload").json)
    assert daemon.chat("m").status == 200
    for path in ("/health", "/v1/models", "/v1/models/m", "/models", "/running"):
        offers |= fields_of(f"GET {path}", daemon.get(path).json)
    report = daemon.get("/control/report?unit=m").json
    offers["GET /control/report $.groups[].seconds"] = set(report["groups"][0]["seconds"])
    offers["GET /control/report $.slowest[]"] = set(report["slowest"][0])
    models = daemon.get("/v1/models").json["data"]
    offers["GET /v1/models $.data[].status"] |= {f"value={model['status'].get('value')}" for model in models}
    running = daemon.get("/running").json["running"]
    offers["GET /running $.running[]"] |= {f"state={each.get('state')}" for each in running}
    return offers


def event_values(daemon):
    """Those that the OpenAPI document gives only as strings."""
    lease = daemon.post("/control/leases", {"memory": "1MiB"}).json
    daemon.request("DELETE", f"/control/leases/{lease['id']}")
    assert daemon.chat("m").status == daemon.act("m", "sleep").status == daemon.chat("m").status == 200
    named = {"state": "state", "lease": "change", "cache": "action", "warning": "code", "request": "stop_reason"}
    return {
        f"{kind} $.{field}": {str(event.get(field)) for event in daemon.events(kind)} for kind, field in named.items()
    }


def headers(daemon):
    def of(method, path, body=None, sent=ADMIN):
        with daemon.open(method, path, body, sent) as reply:
            given = {name.lower(): value for name, value in reply.headers.items()}
            if method == "POST":
                reply.read()
        ours = [name for name in given if name.startswith(("x-", "access-control-", "content-security-"))]
        exposed = re.findall(r"[\w-]+", given.get("access-control-expose-headers", "").lower())
        kind = [f"content-type={given['content-type'].split(';')[0]}"] if "content-type" in given else []
        where = [f"location={given['location']}"] if "location" in given else []
        return [str(reply.status), *ours, *kind, *where, *(f"exposes={name}" for name in exposed)]

    return {
        "a reply": of("POST", CHAT, chat_body("m"), USER | ORIGIN),
        "a stream": of("POST", CHAT, chat_body("n", stream=True)),
        "a lookup of streams": of("POST", "/upstream/off/v1/streams/lookup", {"conversation_ids": []}),
        "forgetting a stream": of("DELETE", "/upstream/off/v1/stream?conv_id=0"),
        "a preflight": of("OPTIONS", CHAT, sent=ORIGIN | {"Access-Control-Request-Method": "POST"}),
        "events, followed": of("GET", "/control/events", sent=ADMIN | {"Accept": "text/event-stream"}),
        **{
            f"GET {path}": of("GET", path)
            for path in ("/", "/ui/", "/metrics", "/logs", "/logs/stream", "/upstream/m", "/upstream/m/health")
        },
    }


def errors(daemon):
    replies = {
        "not JSON": daemon.post(CHAT, b"{"),
        "not a form": daemon.post("/v1/audio/transcriptions", b"{", ADMIN | {"Content-Type": "multipart/form-data"}),
        "no model": daemon.post(CHAT, {}),
        "a bad argument": daemon.get("/control/report?since=soon"),
        "/sdapi of a llama unit": daemon.post("/sdapi/v1/txt2img", {"model": "m"}),
        "/v1/audio/voices of a llama unit": daemon.get("/v1/audio/voices?model=m"),
        "no key": daemon.get("/v1/models", {}),
        "no admin key": daemon.get("/control/status", USER),
        "a closed path": daemon.post("/upstream/m/slots/0?action=save"),
        "no such model": daemon.chat("nobody"),
        "no such model, for Anthropic": daemon.post("/v1/messages", chat_body("nobody")),
        "/comfyui with no such unit": daemon.get("/comfyui/"),
        "no such unit": daemon.act("nobody", "start"),
        "no such lease": daemon.request("DELETE", "/control/leases/0"),
        "no such request": daemon.request("DELETE", "/control/requests/0"),
        "no such stream": daemon.get("/upstream/m/v1/stream?conv_id=0"),
        "no such route": daemon.get("/nowhere"),
        "a wrong method": daemon.get(CHAT),
        "a lease larger than the GPU": daemon.post("/control/leases", {"memory": "1GiB"}),
        "a large body": daemon.chat("m", "word " * 1000),
        "a compressed body": daemon.post(CHAT, chat_body("m"), ADMIN | {"Content-Encoding": "gzip"}),
        "a failed unit": daemon.chat("broken"),
        "a stopped unit": daemon.chat("off"),
        "a look at a unit that is down": daemon.get("/upstream/off/health"),
    }
    with reloaded(daemon, "[") as refusal:
        replies["a reload of a broken config"] = refusal
    with reloaded(daemon, re.sub(r"\w+_keys = \[[^]]*]", "", daemon.config.read_text())):
        replies["a foreign page, with no keys set"] = daemon.get("/v1/models", {"Origin": "https://other.example"})
    daemon.until("m", in_flight=0)
    with reloaded(daemon, daemon.config.read_text().replace("max_requests = 64", "max_requests = 1")), daemon.busy("m"):
        replies["a full queue"] = daemon.chat("m")

    def words(reply):
        body, error = reply.json, reply.json.get("error", {})
        found = {"code": error.get("code"), "type": error.get("type"), "$.type": body.get("type")}
        present = [*{"message"} & error.keys(), *(name for name in ("Retry-After", "Allow") if name in reply.headers)]
        return [str(reply.status), *present, *(f"{name}={value}" for name, value in found.items() if value)]

    return {case: words(reply) for case, reply in replies.items()}


@contextmanager
def reloaded(daemon, config):
    usual = daemon.config.read_text()
    daemon.config.write_text(config)
    yield daemon.post("/control/reload")
    daemon.config.write_text(usual)
    assert daemon.post("/control/reload").status == 200


def metrics(daemon):
    assert daemon.chat("m").status == 200
    wait_for(lambda: any(holder["kind"] == "unit" for holder in daemon.status()["gpus"][0]["holders"]))
    offers = defaultdict(set)
    for family in text_string_to_metric_families(daemon.get("/metrics").body.decode()):
        for sample in family.samples:
            values = (f"{name}={value}" for name, value in sample.labels.items() if name in LABELS_WITH_FIXED_VALUES)
            offers[sample.name] |= {f"({family.type})", *sample.labels, *values}
    return offers


def history_columns(daemon):
    with closing(sqlite3.connect(f"{(daemon.state_dir / 'recorder.sqlite').as_uri()}?mode=ro", uri=True)) as history:
        return {
            table: [f"{name}:{kind}" for _, name, kind, *_ in history.execute(f"PRAGMA table_info({table})")]
            for table in ("requests", "events", "gpu_samples")
        }


def run_all(daemon, commands):
    def run(command):
        program, *args = command.split()
        options = {"env": daemon.env, "cwd": daemon.folder, "capture_output": True, "text": True}
        return subprocess.run([BIN / program, *args], stdin=subprocess.DEVNULL, check=False, **options)

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(commands, pool.map(run, commands), strict=True))


def verbs_and_flags(daemon):
    def flags(text):
        rows = re.findall(r"^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)", text.partition("Options:")[2], re.MULTILINE)
        variables = re.findall(r"LLAMA_SUPERVISOR_\w+", text)
        return {*re.findall(r"-[\w-]+", " ".join(rows)), *variables} - {"-h", "--help"}

    def helps(commands):
        shown = run_all(daemon, [f"{command} --help" for command in commands])
        return {command: each.stdout for command, each in zip(commands, shown.values(), strict=True)}

    texts = helps(["llama-supervisor", "supervisorctl"])
    verbs = re.findall(r"^  ([a-z-]+)", texts["supervisorctl"].partition("Commands:")[2], re.MULTILINE)
    texts |= helps([f"supervisorctl {verb}" for verb in verbs])
    return {"verbs": verbs} | {command: flags(text) for command, text in texts.items()}


def command_results(daemon):
    (daemon.folder / "broken.toml").write_text("[")
    (daemon.folder / "swap.yaml").write_text("models: {m: {cmd: 'llama-server -m m.gguf --port ${PORT}'}}")
    (daemon.folder / "m.gguf").symlink_to(tools.fast_model())
    commands = [
        "llama-supervisor --config broken.toml",
        "llama-supervisorctl status m",
        "supervisorctl status broken",
        "supervisorctl status nobody",
        "supervisorctl status --url unix:no-daemon.sock",
        "supervisorctl swap",
        "supervisorctl cancel 0",
        "supervisorctl lease --memory 1MiB -- ./no-program",
        "supervisorctl report --csv",
        "supervisorctl check config.toml --json",
        "supervisorctl check broken.toml --json",
        "supervisorctl explain --json",
        "supervisorctl import swap.yaml --json",
        "supervisorctl init . --json",
    ]
    offers = {}
    for command, done in run_all(daemon, commands).items():
        offers[command] = [f"exit={done.returncode}"]
        if command.endswith("--json") and done.stdout:
            offers |= fields_of(command, json.loads(done.stdout))
        if command.endswith("--csv"):
            offers[command] += done.stdout.partition("\n")[0].split(",")
    return offers


def mcp_tools(daemon):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([BIN / "supervisorctl", "mcp"], env=daemon.env, **pipes) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())["result"] if "id" in message else None

        send(id=1, method="initialize", params=hello)
        send(method="notifications/initialized")
        listed = send(id=2, method="tools/list")["tools"]
    return {
        "tools": [tool["name"] for tool in listed],
        "read-only tools": [tool["name"] for tool in listed if tool.get("annotations", {}).get("readOnlyHint")],
        **{tool["name"]: arguments_of(tool["inputSchema"].get("properties", {})) for tool in listed},
    }


AREAS = {
    "routes": routes,
    "control_arguments": control_arguments,
    "control_replies": control_replies,
    "other_replies": other_replies,
    "event_values": event_values,
    "metrics": metrics,
    "headers": headers,
    "errors": errors,
    "history_columns": history_columns,
    "verbs_and_flags": verbs_and_flags,
    "command_results": command_results,
    "mcp_tools": mcp_tools,
}
