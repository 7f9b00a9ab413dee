"""A tool call that follows a seam at once. No model here makes one, so the events are those of llama.cpp's source."""

from supervisor.gateway.apis.anthropic import MessageSeam
from supervisor.gateway.apis.responses import ResponseSeam


def block(kind, index, **fields):
    return {"type": f"content_block_{kind}", "index": index} | fields


def call(index, name):
    start = block("start", index, content_block={"type": "tool_use", "id": name, "name": name})
    return [start, block("delta", index, delta={"type": "input_json_delta", "partial_json": "{}"})]


def test_tool_calls_are_numbered_after_the_text_from_before_the_seam():
    opening = [{"type": "message_start"}, block("start", 0, content_block={"type": "text", "text": ""})]
    seam, stops = MessageSeam(opening, {}, 5, 5, is_at_limit=False), [block("stop", index) for index in range(3)]
    events = [{"type": "message_start"}, *call(0, "ls"), *call(1, "cat"), *stops]
    assert list(filter(None, map(seam.rewrite, events))) == [*call(1, "ls"), *call(2, "cat"), *stops]


def test_a_function_call_is_numbered_after_the_message_from_before_the_seam():
    def item(index, item_id):
        return {"type": "response.output_item.added", "output_index": index, "item": {"id": item_id}}

    def arguments(index):
        return {
            "type": "response.function_call_arguments.delta",
            "output_index": index,
            "item_id": "fc_1",
            "delta": "{}",
        }

    seam = ResponseSeam([item(0, "msg_1")], {}, 5, 5, is_at_limit=False)
    assert list(map(seam.rewrite, [item(0, "fc_1"), arguments(0)])) == [item(1, "fc_1"), arguments(1)]
