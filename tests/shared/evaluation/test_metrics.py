import json
from dataclasses import replace

import pytest

from shared.data.rows import Row
from shared.data.template_probes import turn
from shared.errors import InputError
from shared.evaluation.metrics import Metric, choose_metric
from shared.evaluation.questions import Reply

CALL = {"name": "switch", "arguments": {"room": "hall", "on": True}}
OTHER_ORDER = '{"arguments": {"on": true, "room": "hall"}, "name": "switch"}'
HERMES = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
XML = "<tool_call>\n<function=switch>\n<parameter=%s>\n%s\n</parameter>\n<parameter=%s>\n%s\n</parameter>\n</function>"
XML += "\n</tool_call>"


def row_of(answer):
    calls = isinstance(answer, list) and [{"type": "function", "function": call} for call in answer]
    return Row(
        "line 1", [turn("user"), turn("assistant", "", tool_calls=calls) if calls else turn("assistant", answer)]
    )


def is_right(name, expected, text, **more):
    metric = Metric(name)
    return metric.score([metric.question(row_of(expected))], [Reply(text, True, 1, **more)])[0]


@pytest.mark.parametrize(
    ("name", "expected", "right", "wrong"),
    [
        ("exact", "New York", [" New  York\n", "<think>Boston</think>New York"], ["new york", "New York.", ""]),
        ("number", "3 + 4\n#### 1,234", ["It is $1234.", "1,234.00", "5 then 1234"], ["1234 or 5", "234", "-1234", ""]),
        ("number", "-5", ["It fell to -5.", "\u22125", "-$5"], ["10-5", "5"]),
        ("number", "1/2", ["0.5", "about .50", "2/4"], ["3/2", "2", "9" * 5000]),
        ("number", "3", ["1,2,3", "It ends...3"], ["1.3"]),
        ("number", r"\boxed{\frac{1}{2}}", ["0.5", "0,5", r"\dfrac{2}{4}"], [r"\frac{7}{2}", "2", "7,5"]),
        ("number", "70000", ["70{,}000", r"70,\!000", r"70\,000 m^2"], [r"-\$70000", "\u201370000", "<think>70000"]),
        ("label", "A*", ["a*."], ["A"]),
        ("contains", "Paris", ["It is paris, I think."], ["Parisian", "<think>Paris</think>Rome"]),
        ("contains", "4", ["It is 4.", "(4)"], ["42", "3.4", "4.5", "-4"]),
        ("contains", "東京", ["首都は東京です"], ["京都"]),
        (
            "label",
            "Billing",
            ["billing.", '"BILLING"', "**Billing.**", "\u201cbilling\u201d"],
            ["billing issue", "not billing"],
        ),
        ("label", "C++", ["c++"], ["C", "C#"]),
        ("json", '{"a": 1, "b": [true]}', ['```json\n{"b":[true],"a":1.0}\n```'], ['{"a": 1, "b": [1]}', '{"a": 1']),
        ("tool_call", [CALL], [OTHER_ORDER, HERMES], [HERMES.replace("true", '"true"'), HERMES * 2, "switch hall"]),
        ("tool_call", HERMES, [OTHER_ORDER], [HERMES.replace("hall", "shed")]),
        ("tool_call", "Hello!", ["Good day."], [HERMES, "<tool_call>{", "", "<think>I should"]),
    ],
)
def test_right_and_wrong_answers(name, expected, right, wrong):
    assert [is_right(name, expected, text) for text in right + wrong] == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            HERMES,
            f"Using {{x}}: <tool_call>{OTHER_ORDER}</tool_call>",
            [OTHER_ORDER, HERMES[:-12], HERMES.replace("}}", "}}}")],
        ),
        (HERMES, HERMES, [HERMES.replace("}}", "}}]"), f"<tool_call></tool_call>{OTHER_ORDER}"]),
        (HERMES, HERMES, [HERMES.replace("arguments", "parameters"), HERMES.replace("\n{", "\nnow {")]),
        (f"[TOOL_CALLS][{OTHER_ORDER}]", f"[TOOL_CALLS] [{OTHER_ORDER}]", [f"[TOOL_CALLS][{OTHER_ORDER}"]),
        ('[switch(room="a hall")]', '[switch( room="a hall" )]', ['[switch(room="ahall")]']),
        (XML % ("room", "hall", "on", "true"), XML % ("on", "true", "room", "hall"), [XML % ("room", "hall", "on", 0)]),
        (
            '[TOOL_CALLS]switch[ARGS]{"room": "hall", "on": true}',
            '[TOOL_CALLS]switch[ARGS]{"on":true,"room":"hall"}',
            ['[TOOL_CALLS]turn[ARGS]{"on":true,"room":"hall"}', HERMES],
        ),
    ],
)
def test_a_call_must_be_in_the_syntax_of_the_models_template(reference, right, wrong):
    assert is_right("tool_call", [CALL], right, reference=reference)
    assert not any(is_right("tool_call", [CALL], text, reference=reference) for text in wrong)


def test_of_a_server_only_the_calls_that_it_has_parsed_count():
    assert is_right("tool_call", [CALL], "", calls=[CALL]) and not is_right("tool_call", [CALL], HERMES, calls=[])


def test_a_call_in_any_syntax_is_wrong_where_none_is_expected():
    metric = Metric("tool_call")
    question = metric.question(replace(row_of("Hello!"), tools=[{"function": {"name": "switch"}}]))
    texts = "I can switch it.", "[switch(on=True)]", "to=functions.switch", '{"name": "switch", "parameters": {"on'
    assert metric.score([question] * 4, [Reply(text, True, 1) for text in texts]) == [True, False, False, False]


def test_the_first_call_of_a_chat_is_asked_for_and_otherwise_its_last_answer():
    row = row_of([CALL])
    row.messages.extend([turn("tool", "done"), turn("assistant", "It is on.")])
    assert Metric("tool_call").question(row).calls == [CALL]
    assert (Metric("exact").question(row).prompt, Metric("exact").question(row).expected) == ("done", "It is on.")


@pytest.mark.parametrize(
    ("answers", "name"),
    [
        ([[CALL], "Hello there", "Bye"], "tool_call"),
        (['{"a": 1}', "[2]"], "json"),
        (['{"name": "a", "parameters": {}, "licence": "MIT"}', '{"name": "b", "parameters": "7B"}'], "json"),
        (["spam", "ham", "Spam", "ham"], "label"),
        (["0", "1"] * 5, "label"),
        ([str(number) for number in range(12)] * 4, "number"),
        (["Add them.\n#### 7", "So the answer is 12."], "number"),
        (["Paris", "Rome", "New Delhi"], "exact"),
        (
            ["A rainbow has seven colours, and red is the first of those 7.", "Hello, how may I help you on this day?"],
            None,
        ),
    ],
)
def test_the_metric_is_chosen_from_the_answers(answers, name):
    assert choose_metric(map(row_of, answers)) == name


def test_a_users_function_gets_its_arguments_by_name_or_in_order(tmp_path):
    lines = ["def named(prompt, expected, answer): return (prompt, expected, answer) == ('Hello', 'e', 'a')"]
    lines += ["def plain(x, y): return (x, y) == ('a', 'e')", "def half(x, y): return 0.5", "def bad(x, y): 1 / 0"]
    (file := tmp_path / "mine.py").write_text("\n".join(lines))
    assert is_right(f"{file}:named", "e", "a") and is_right(f"{file}:plain", "e", "a")
    assert not is_right(f"{file}:plain", "a", "e")
    for name, message in {"half": "returns 0.5 on line 1", "bad": "ZeroDivision", "plan": "mean plain"}.items():
        with pytest.raises(InputError, match=message):
            is_right(f"{file}:{name}", "e", "a")
