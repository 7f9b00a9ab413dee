import json

import anyio
import pytest

from supervisor.host import result_store
from supervisor.host.result_store import KEPT_FOR, MOST_BYTES, MOST_RESULTS, Part, Result, ResultStore, beyond_limits


def result(size=1, ended_at=0.0):
    return Result(1, "comfy", "job", "folder", ended_at, {"file": Part("file", size, {})})


@pytest.mark.parametrize(
    "results",
    [
        [result(ended_at=-1), result()],
        [result(), result(MOST_BYTES)],
        [result() for _ in range(MOST_RESULTS + 1)],
    ],
    ids=["age", "bytes", "count"],
)
def test_the_oldest_goes_at_each_limit(results):
    assert beyond_limits(results, now=KEPT_FOR) == results[:1]


def with_store(folder, use):
    async def run():
        store = ResultStore(folder, lambda *warning: pytest.fail(str(warning)))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.keep_within_limits)
            outcome = await use(store)
            tasks.cancel_scope.cancel()
        return outcome

    return anyio.run(run)


async def chunks(*contents):
    for content in contents:
        yield content


def test_a_part_that_is_too_large_is_left_out_and_a_draft_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(result_store, "LARGEST_RESULT", 10)

    async def use(store):
        async with store.draft("comfy", "abandoned") as draft:
            await store.add_part(draft, "entry", chunks(b"1234"), {})
        async with store.draft("comfy", "job") as draft:
            await store.add_part(draft, "entry", chunks(b"12", b"34"), {})
            await store.add_part(draft, "video", chunks(b"1234", b"1234"), {})
            await store.keep(draft)
        return list(draft.parts), await store.read((await store.of("comfy")).values(), "entry")

    assert with_store(tmp_path, use) == (["entry"], {"job": b"1234"})
    assert len(list(tmp_path.glob("*/*"))) == 2


def test_version_1_is_read_and_what_a_power_cut_spoiled_is_removed(tmp_path):
    for name, content in (("whole", "1234"), ("short", "12"), ("unfinished", "1234")):
        (folder := tmp_path / name).mkdir()
        (folder / "a").write_text(content)
        parts = {"history": {"file": "a", "size": 4, "headers": {}}}
        manifest = {"version": 1, "unit": "comfy", "job": name, "folder": name, "ended_at": 1e12, "parts": parts}
        if name != "unfinished":
            (folder / "manifest.json").write_text(json.dumps(manifest))

    async def use(store):
        return await store.read((await store.of("comfy")).values(), "history")

    assert with_store(tmp_path, use) == {"whole": b"1234"}
    assert [folder.name for folder in tmp_path.iterdir()] == ["whole"]
