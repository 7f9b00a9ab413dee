"""What each of ComfyUI's routes means for its unit. Each is also served under /api."""

from supervisor.engines.base import Access

_READ_ON_DEMAND = (
    "/docs/", "/embeddings", "/experiment/", "/extensions", "/features", "/global_subgraphs", "/i18n",
    "/internal/files/", "/internal/folder_paths", "/models", "/node_replacements", "/object_info", "/settings",
    "/system_stats", "/templates/", "/userdata", "/users", "/v2/userdata", "/view", "/workflow_templates",
)  # fmt: skip
"""How the paths begin that its page reads only when it loads, or when its user does something.

Any other read wakes nothing, since an extension may poll a route of its own for as long as a tab is open.
"""


def access_to(method: str, path: str) -> Access:
    path = without_api(path)
    if method == "POST" and path == "/prompt":
        return Access.WORK
    if method not in ("GET", "HEAD", "OPTIONS") or asks_for_restart(path):
        return Access.LIGHT_USE
    if method == "GET" and path in ("/", "/index.html"):
        return Access.PAGE_LOAD
    is_code_of_its_page = path.startswith("/assets/") and path.endswith((".js", ".css"))
    is_on_demand = method != "OPTIONS" and (is_code_of_its_page or path.startswith(_READ_ON_DEMAND))
    return Access.LIGHT_USE if is_on_demand else Access.PASSIVE


def asks_for_restart(path: str) -> bool:
    """Its Manager's route, which older releases take as a GET."""
    return path.endswith("/manager/reboot")


def without_api(path: str) -> str:
    return path.removeprefix("/api") if path.startswith("/api/") else path
