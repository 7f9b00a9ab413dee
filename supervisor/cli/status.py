"""`supervisorctl status`."""

from supervisor.cli.client import Client
from supervisor.cli.exits import NOT_FOUND, UNIT_FAILED, fail
from supervisor.cli.show import print_json, sharing_lines, units_table


def show_status(client: Client, unit: str | None, *, as_json: bool) -> None:
    report = client.get("/control/status")
    if unit not in (None, "all"):
        names = [each["name"] for each in report["units"]]
        report["units"] = [each for each in report["units"] if unit in (each["name"], *each["aliases"])]
        if not report["units"]:
            fail(f"there is no unit {unit!r}; the units are: {', '.join(names)}", NOT_FOUND)
    if as_json:
        print_json(report)
    else:
        print("\n\n".join(filter(None, [units_table(report["units"]), sharing_lines(report)])))
    if any(each["state"] == "failed" for each in report["units"]):
        raise SystemExit(UNIT_FAILED)
