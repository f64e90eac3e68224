"""Reasoning, tool calls and labels, in each form that data sets store them in."""

import json

import pytest

from snugfit.text.conversations import RecordReader
from snugfit.text.fields import BadRecord
from tests.recipes.conversations import turns

ASK, REPLY = turns("a", "b")
FUNCTION = {"name": "find", "arguments": {"key": "é"}}
AS_TEXT = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
TOOL = {"name": "find", "parameters": {"properties": {"key": {"type": "string", "default": None}}}}


def read(record, chosen=None, ignored=(), **more):
    record = {"messages": record} if isinstance(record, list) else record
    return RecordReader(chosen or {}, ignored).read(record, **more)


def reply(**fields):
    return {"role": "assistant", **fields}


@pytest.mark.parametrize(
    "turn",
    [
        REPLY | {"reasoning_content": "why"},
        REPLY | {"thinking": "why", "reasoning": "why"},
        reply(content=[{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "b"}]),
        reply(content=[{"type": "reasoning", "value": "why"}, {"type": "text", "value": "b", "text": None}]),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(turn):
    assert read([ASK, turn]).messages[1] == REPLY | {"reasoning_content": "why"}
    assert read([ASK, turn], ignored=["Reasoning"]).messages[1] == REPLY


@pytest.mark.parametrize(
    "turns",
    [
        [reply(content="b", tool_calls=[{"id": "1", "type": "function", "function": AS_TEXT}])],
        [reply(content="b", tool_calls=json.dumps([FUNCTION]))],
        [reply(content="b", function_call=AS_TEXT)],
        [
            reply(
                content=[{"type": "text", "value": "b"}, {"type": "tool_call", "value": json.dumps(FUNCTION)}]
            )
        ],
        [{"from": "gpt", "value": "b"}, {"from": "function_call", "value": json.dumps(FUNCTION)}],
        [{"from": "gpt", "value": "b"}, {"from": "function_call", "value": [AS_TEXT]}],
    ],
)
def test_every_form_of_a_call_is_the_same_call(turns):
    conversation = read([ASK, *turns, {"role": "function", "content": {"found": "é"}}, REPLY])
    _, calling, result, _ = conversation.messages
    [call] = calling.pop("tool_calls")
    assert calling == REPLY and call["function"] == FUNCTION and conversation.trained == [1, 3]
    assert result == {"role": "tool", "content": '{"found": "é"}', "tool_call_id": call["id"], "name": "find"}


def test_results_inside_a_reply_become_turns_of_their_own():
    turn = reply(content="b", tool_calls=[FUNCTION], tool_responses=[{"name": "find", "response": "c"}])
    conversation = read([ASK, turn])
    assert [each["content"] for each in conversation.messages] == ["a", "", "c", "b"]
    assert conversation.trained == [1, 3]


def test_each_result_is_matched_with_its_call():
    calls = [FUNCTION | {"name": name} for name in "xyz"]
    results = [{"role": "tool", "content": "", "name": "y"}, *[{"role": "tool", "content": ""}] * 2]
    _, calling, *answers = read([ASK, reply(tool_calls=calls), *results]).messages
    ids = {call["function"]["name"]: call["id"] for call in calling["tool_calls"]}
    assert [(each["name"], each["tool_call_id"]) for each in answers] == [(name, ids[name]) for name in "yxz"]
    assert len(set(ids.values())) == 3


@pytest.mark.parametrize("tools", [{"tools": json.dumps([TOOL])}, {"functions": [TOOL]}])
def test_tools_get_openais_wrapper(tools):
    assert read({"messages": [ASK, REPLY], **tools}).tools == [{"type": "function", "function": TOOL}]


def test_a_null_argument_is_kept_unless_it_is_padding():
    def arguments(tools=None, **more):
        turn = reply(tool_calls=[FUNCTION | {"arguments": {"key": None, "other": None}}])
        return read({"messages": [ASK, turn], "tools": tools}, **more).messages[1]["tool_calls"][0][
            "function"
        ]["arguments"]

    assert arguments() == {"key": None, "other": None}
    assert arguments([TOOL]) == {"key": None}
    assert arguments(pads_with_nulls=True) == {}


def test_a_null_inside_an_argument_is_kept_unless_it_is_padding():
    def key(schema=None, **more):
        turn = reply(tool_calls=[FUNCTION | {"arguments": {"key": [{"owner": None, "other": None}]}}])
        tools = schema and [{"name": "find", "parameters": {"properties": {"key": schema}}}]
        [call] = read({"messages": [ASK, turn], "tools": tools}, **more).messages[1]["tool_calls"]
        return call["function"]["arguments"]["key"]

    assert key() == key({"type": "array"}) == [{"owner": None, "other": None}]
    assert key({"items": {"properties": {"owner": {}}}}) == [{"owner": None}]
    assert key(pads_with_nulls=True) == [{}]


@pytest.mark.parametrize(
    "off", [{"weight": 0}, {"train": False}, {"Training": "false"}, {"loss_weight": 0.0}]
)
def test_a_turn_may_stay_out_of_the_loss(off):
    assert read([ASK, REPLY | off, ASK, REPLY | {"train": True}]).trained == [3]


def test_a_record_that_is_labelled_false_is_not_trained():
    def trained(label, /, **chosen):
        return read({"prompt": "a", "completion": "b", "label": label}, chosen).trained

    assert [trained(label) for label in (False, "FALSE", True, "sport", 0)] == [[], [], [1], [1], [1]]
    assert trained(0, label="label") == [] and trained(False, completion="label") == [1]
    assert read({"text": "a", "label": False}) == "a"


@pytest.mark.parametrize(
    ("record", "words", "field"),
    [
        ({"chosen": [REPLY], "rejected": [REPLY]}, "chosen and rejected", "chosen"),
        ({"Images": ["a.png"]}, "has images", "images"),
        (
            {"system": "s", "messages": [{"role": "system", "content": "t"}, ASK, REPLY]},
            "another system",
            "system",
        ),
        ({"messages": [ASK, REPLY | {"weight": 0.5}]}, "weight 0.5", "weight"),
    ],
)
def test_what_would_be_trained_in_part_is_refused_with_a_flag_that_works(record, words, field):
    record = {"messages": [ASK, REPLY], "audio": []} | record
    with pytest.raises(BadRecord, match=f"{words}.*--ignore-field {field}"):
        read(record)
    assert read(record, ignored=[field]).trained


def test_the_chosen_reply_can_be_learned():
    record = {"conversations": [ASK], "chosen": {"from": "gpt", "value": "b"}, "rejected": reply(content="c")}
    assert read(record, {"prompt": "conversations", "completion": "chosen"}).messages == [ASK, REPLY]


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ({"from": "function_call", "value": "find(key)"}, "not valid JSON"),
        (reply(tool_calls=[{"arguments": {}}]), "no name"),
        (reply(tool_calls=[{"name": "find", "args": {"key": 1}}]), "with args"),
        (reply(tool_calls=[{"name": "find", "arguments": "[1]"}]), "must be an object"),
        (reply(content=[{"type": "tool_use", "name": "find"}]), "type tool_use"),
        ({"role": "tool", "content": [{"type": "text", "text": "a"}, {"type": "image"}]}, "type image"),
    ],
)
def test_a_broken_turn_is_refused(turn, words):
    with pytest.raises(BadRecord, match=words):
        read([ASK, turn])
