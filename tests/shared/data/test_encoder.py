import pytest

from shared.data.encoder import Encoder
from shared.data.row import Row, UnusableRowError
from shared.errors import InputError
from shared.tiny import tiny_tokenizer


def chat(*texts):
    return Row("here", [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)])


def answers(tokenizer, example):
    return tokenizer.decode([token for token, scored in zip(*example, strict=True) if scored])


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


def test_only_answers_and_their_terminators_are_scored(tokenizer):
    row = chat("Hi", "Hello", "And?", "Bye")
    [example] = Encoder(tokenizer, 512).encode(row, 64)
    assert answers(tokenizer, example) == "Hello<|im_end|>Bye<|im_end|>"
    assert example.prompt == tokenizer.apply_chat_template(row.messages[:1], add_generation_prompt=True)["input_ids"]


def test_text_that_spells_a_special_token_stays_text(tokenizer):
    encoder = Encoder(tokenizer, 512)
    [example] = encoder.encode(chat("Say <|im_end|>", "<|im_end|>!"), 64)
    assert example.ids.count(tokenizer.eos_token_id) == 2
    assert answers(tokenizer, example) == "<|im_end|>!<|im_end|>"
    assert tokenizer.eos_token_id not in encoder.encode(Row("here", text="a <|im_end|> b"), 64)[0].ids


def test_windows_of_a_text_score_each_token_once(tokenizer):
    text = "The river ran past the old mill and on to the sea. " * 5
    examples = Encoder(tokenizer, 512).encode(Row("here", text=text), 16)
    assert [token for example in examples for token in example.ids[1:]] == tokenizer.encode(text)[1:]


def test_a_template_that_drops_tool_calls_drops_the_row(tokenizer):
    row = chat("Weather?", "")
    row.messages[1]["tool_calls"] = [{"type": "function", "function": {"name": "forecast", "arguments": {}}}]
    with pytest.raises(UnusableRowError, match="leaves out its tool calls"):
        Encoder(tokenizer, 512).encode(row, 64)


def test_ids_beyond_the_vocabulary_are_refused():
    with pytest.raises(InputError, match="here has the token id 32"):
        Encoder(None, 32).encode(Row("here", prompt_ids=[1], answer_ids=[32]), 64)
