"""ComfyUI's lists of jobs, made from what its process knows and what is kept of earlier ones."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Job = dict[str, Any]


class HistoryQuery(Struct):
    max_items: Annotated[int, Meta(gt=0)] | None = None
    offset: int = -1

    def page_of(self, jobs: list[str]) -> list[str]:
        """With no offset, the latest."""
        if self.offset >= 0:
            return jobs[self.offset :][: self.max_items]
        return jobs[-self.max_items :] if self.max_items else jobs


class JobsQuery(Struct, forbid_unknown_fields=True):
    status: str = ""
    workflow_id: str = ""
    sort_by: Literal["created_at", "execution_duration"] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    limit: Annotated[int, Meta(gt=0)] | None = None
    offset: Annotated[int, Meta(ge=0)] = 0

    @property
    def statuses(self) -> set[str]:
        return set(self.status.lower().replace(",", " ").split())

    @property
    def wants_finished_jobs(self) -> bool:
        return not self.statuses or bool(self.statuses - {"pending", "in_progress"})

    def page_of(self, jobs: list[Job]) -> dict[str, object]:
        wanted = sorted(filter(self._wants, jobs), key=self._rank, reverse=self.sort_order == "desc")
        page = wanted[self.offset :][: self.limit]
        has_more = self.offset + len(page) < len(wanted)
        pagination = {"offset": self.offset, "limit": self.limit, "total": len(wanted), "has_more": has_more}
        return {"jobs": page, "pagination": pagination}

    def _wants(self, job: Job) -> bool:
        has_status = not self.statuses or job.get("status") in self.statuses
        return has_status and self.workflow_id in ("", job.get("workflow_id"))

    def _rank(self, job: Job) -> float:
        began, ended = job.get("execution_start_time"), job.get("execution_end_time")
        duration = ended - began if began and ended else 0
        return (job.get("create_time") or 0) if self.sort_by == "created_at" else duration


def as_history(entries: Mapping[str, bytes]) -> bytes:
    return b"{%s}" % b", ".join(b"%s: %s" % (json.dumps(job).encode(), entry) for job, entry in entries.items())
