"""A tool that is added in the middle of a conversation leaves the cached prefix as it was."""

from tests.support.scripted import answer, call, last_prompt

QUESTION = {"role": "user", "content": "Look"}
SEARCH, READ, MAIL = ({"name": name, "description": f"It can {name}."} for name in ("search", "read", "mail"))
DEFERRED = MAIL | {"defer_loading": True}


def test_messages_describes_a_deferred_tool_where_it_is_loaded(qwen):
    qwen.r0.script = call("search")
    thinking = {"type": "adaptive"}
    (use,) = answer(qwen, "messages", messages=[QUESTION], tools=[SEARCH, READ], thinking=thinking)["content"]
    first = last_prompt(qwen)

    reference = {"type": "tool_reference", "tool_name": "mail"}
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": [reference]}
    history = [QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    qwen.r0.script = call("mail")
    response = answer(qwen, "messages", messages=history, tools=[SEARCH, DEFERRED, READ], thinking=thinking)
    assert response["content"][0]["name"] == "mail"
    assert last_prompt(qwen).startswith(first)
    assert "It can mail." in last_prompt(qwen)


def test_a_deferred_tool_that_only_a_hosted_search_could_load_is_listed_last(qwen):
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    answer(qwen, "messages", messages=[QUESTION], tools=[hosted, DEFERRED, READ], max_tokens=1)
    assert last_prompt(qwen).index("It can read.") < last_prompt(qwen).index("It can mail.")


def test_responses_lists_a_deferred_tool_last_unless_the_client_can_search_for_it(qwen):
    tools = [{"type": "function", **each} for each in (DEFERRED, READ)]
    answer(qwen, "responses", input="Look", tools=tools, max_tokens=1)
    assert last_prompt(qwen).index("It can read.") < last_prompt(qwen).index("It can mail.")
    search = {"type": "tool_search", "execution": "client"}
    answer(qwen, "responses", input="Look", tools=[*tools, search], max_tokens=1)
    assert "It can mail." not in last_prompt(qwen)


def test_a_chats_deferred_tool_is_listed_last(qwen):
    tools = [{"function": SEARCH}, {"function": MAIL, "defer_loading": True}, {"function": READ}]
    answer(qwen, "chat/completions", messages=[QUESTION], tools=tools, max_tokens=1)
    assert last_prompt(qwen).index("It can read.") < last_prompt(qwen).index("It can mail.")


def test_system_messages_add_and_remove_tools(qwen):
    def change(kind, name):
        return {
            "role": "system",
            "content": [{"type": kind, "tool": {"type": "tool_reference", "name": name}}],
        }

    history = [QUESTION, change("tool_addition", "mail"), change("tool_removal", "mail")]
    answer(qwen, "messages", messages=history, tools=[READ, DEFERRED], max_tokens=1)
    after_question = last_prompt(qwen).partition("Look")[2]
    assert after_question.index("It can mail.") < after_question.index("no longer call the function mail")
