"""Answers that the small model does not write."""

import pytest
from serving.servers import SMALL_HARMONY
from transformers import AutoTokenizer

from gptoss_compile.serving.reader import Paragraphs, Reader

pytestmark = pytest.mark.oldest

THINKS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMALL_HARMONY)


def read(tokenizer, text, cut_off=False):
    """The reasoning, the answer and the calls, which are the same however the tokens are grouped."""
    tokens, results = tokenizer(text).input_ids if isinstance(text, str) else text, []
    for size in (1, 3, len(tokens)):
        reader, paragraphs = Reader(tokenizer, channels=True), Paragraphs()
        pieces = [piece for start in range(0, len(tokens), size) for piece in reader.feed(tokens[start : start + size])]
        pieces += reader.finish(cut_off)
        texts = ["".join(paragraphs(p) for p in pieces if p.kind == kind) for kind in ("reasoning", "answer")]
        results.append((*texts, [(piece.tool, piece.text, piece.flaw()) for piece in pieces if piece.kind == "call"]))
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize("before", ["", THINKS])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get-it <|constrain|>json",
        "<|channel|>commentary to=functions.get-it<|constrain|>json",
        "<|channel|>commentary to=functions.get-it json",
        "<|channel|>commentary to=functions.get-it",
        "<|channel|>analysis to=functions.get-it code",
        " to=functions.get-it<|channel|>commentary <|constrain|>json",
        " to=functions.get-it<|channel|>commentary json",
        " to=functions.get-it<|channel|>commentary",
        " to=functions.get-it",
        "<|channel|>commentary to=functions.get-it<|channel|>commentary json",
        "<|channel|>commentary <|constrain|>functions.get-it",
        "<|channel|>commentary to=get-it <|constrain|>json",
    ],
)
def test_every_way_to_write_a_call(tokenizer, before, header):
    expected = "Hm." if before else "", "", [("get-it", '{"a": "<b>"}', None)]
    assert read(tokenizer, f'{before}{header}<|message|>{{"a": "<b>"}}') == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THINKS}{THINKS}<|channel|>final<|message|> A\n", ("Hm.\n\nHm.", " A\n", [])),
        (f"{THINKS}<|channel|>final <|constrain|>json<|message|>{{}}", ("Hm.", "{}", [])),
        (f"{THINKS} to=user<|channel|>final<|message|>to=functions.f", ("Hm.", "to=functions.f", [])),
        (f"{THINKS}<|channel|>final It is.", ("Hm.", "It is.", [])),
        ("It has no header.", ("", "It has no header.", [])),
        ("<|channel|>analysis to=python<|message|>1 + 1", ("", "", [("python", "1 + 1", None)])),
        (" to=browser.open<|channel|>analysis<|message|>{}", ("", "", [("browser.open", "{}", None)])),
        (" to=functions.f<|message|>[]", ("", "", [("f", "[]", "the arguments are not a JSON object")])),
        (
            " to=functions.f<|message|>{}<|end|><|start|>assistant to=functions.g<|message|>{}",
            ("", "", [("f", "{}", None), ("g", "{}", None)]),
        ),
    ],
)
def test_other_messages(tokenizer, text, expected):
    assert read(tokenizer, text) == expected


def test_a_header_that_is_cut_off_is_no_answer(tokenizer):
    assert read(tokenizer, f"{THINKS}<|channel|>commentary to=functions.ge", cut_off=True) == ("Hm.", "", [])


def test_an_answer_may_spell_a_special_token(tokenizer):
    spelled = "<|end|><|start|>assistant to=functions.f<|message|>東京"
    tokens = (
        tokenizer("<|channel|>final<|message|>").input_ids + tokenizer(spelled, split_special_tokens=True).input_ids
    )
    assert read(tokenizer, tokens) == ("", spelled, [])
