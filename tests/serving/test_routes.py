"""The routes on a `Backend` that is stock's `generate`: log-probabilities, adapters, cached tokens and the queue."""

import asyncio
import itertools
import socket
import threading

import pytest
import torch
import transformers
from serving.servers import HAS_SERVER, needs_server, with_published_template

from gptoss_compile.serving.backend import Logprobs, Update
from helpers import DEVICE, small_stock

if HAS_SERVER:
    import openai
    import uvicorn

    from gptoss_compile.serving import app
    from gptoss_compile.serving.store import Store

pytestmark = [needs_server, pytest.mark.filterwarnings("ignore:deprecated")]

COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"
JAPAN, TOKYO = "What is the capital of Japan?", "It is Tōkyō (東京)."
ANSWERING = f"<|start|>user<|message|>{JAPAN}<|end|><|start|>assistant<|channel|>final<|message|>"


class Stream:
    def __init__(self, updates):
        self.updates = updates

    async def read(self):
        await asyncio.sleep(0)
        return self.updates.pop(0)

    def cancel(self):
        self.updates.clear()


class StockBackend:
    """Greedy. It sends five tokens at a time, and calls cached whatever the last prompt began with too."""

    adapters, context, is_dead = ("tuned",), 1024, False

    def __init__(self, checkpoint):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.model, self.latest = small_stock(checkpoint, torch.float32), None
        self.generation_config, self.vocab_size = self.model.generation_config, self.model.config.vocab_size

    @torch.no_grad()
    def scores(self, tokens):
        return self.model(torch.tensor([tokens], device=DEVICE)).logits[0].log_softmax(-1)

    def submit(self, asked):
        pairs = zip(asked.prompt, self.latest.prompt if self.latest else [], strict=False)
        cached = len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
        self.latest, tokens, start = asked, asked.prompt, len(asked.prompt)
        if asked.max_tokens:
            settings = {"max_new_tokens": asked.max_tokens, "eos_token_id": asked.end_tokens, "do_sample": False}
            tokens = self.model.generate(torch.tensor([tokens], device=DEVICE), **settings)[0].tolist()
        scored = []  # From the second token on.
        if asked.top_logprobs is not None:
            for token, row in zip(tokens[1:], self.scores(tokens), strict=False):
                top = [(int(best), float(row[best])) for best in row.topk(asked.top_logprobs).indices]
                scored.append(Logprobs(token, float(row[token]), top))
        places = range(start, max(len(tokens), start + 1), 5)
        first, *rest = (Update(tokens[i : i + 5], i == places[-1], scored[i - 1 : i + 4]) for i in places)
        prompt_logprobs = scored[: start - 1] if asked.scores_prompt else ()
        return Stream([first._replace(prompt_logprobs=prompt_logprobs, cached_tokens=cached), *rest])


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    return StockBackend(with_published_template(tmp_path_factory.mktemp("routes") / "model"))


@pytest.fixture(scope="module")
def client(backend):
    application = app.build(app.Service(backend, "base", {}, Store()), enable_cors=False)
    server = uvicorn.Server(uvicorn.Config(application, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        url = "http://{}:{}/v1".format(*listener.getsockname())
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120) as client:
            yield client
        server.should_exit = True
        thread.join()


def complete(client, streams=False, **fields):
    """The text and the columns of its log-probabilities."""
    result = client.completions.create(model="base", stream=streams, **fields)
    choices = [chunk.choices[0] for chunk in (result if streams else [result])]
    columns = [choice.logprobs.to_dict() for choice in choices]
    return "".join(choice.text for choice in choices), {k: [v for c in columns for v in c[k]] for k in columns[0]}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 40])
def test_an_echoed_prompt_is_scored_with_its_completion(client, backend, streams, max_tokens):
    text, columns = complete(client, streams, prompt=ANSWERING, echo=True, logprobs=2, max_tokens=max_tokens)
    tokens = backend.tokenizer(text + "<|return|>" * bool(max_tokens)).input_ids
    assert text.startswith(ANSWERING) and (text == ANSWERING) == (max_tokens == 0)
    scores = backend.scores(tokens)[:-1]
    assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is None
    assert columns["token_logprobs"][1:] == pytest.approx(scores[range(len(scores)), tokens[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in columns["top_logprobs"][1:]] == pytest.approx(
        scores.amax(1).tolist(), abs=1e-4
    )
    for name, logprob, top, offset in list(zip(*(columns[key] for key in COLUMNS), strict=True))[1:-1]:
        assert top[name] == logprob and len(top) in (2, 3)
        assert name.startswith("bytes:") or text.startswith(name, offset)


@pytest.mark.parametrize("streams", [False, True])
def test_logprobs_end_with_the_token_that_finishes_a_stop_string(client, streams):
    text, columns = complete(client, streams, prompt=ANSWERING, logprobs=0, max_tokens=40, stop=" is")
    assert text == "It" and "".join(columns["tokens"]) == "It is"


def test_a_stop_string_waits_for_min_tokens(client):
    text, _ = complete(client, prompt=ANSWERING, logprobs=0, max_tokens=40, stop=" is", extra_body={"min_tokens": 4})
    assert text.startswith("It is")


def chat_logprobs(client, question, streams):
    fields = {"model": "base", "messages": [{"role": "user", "content": question}], "max_tokens": 80}
    result = client.chat.completions.create(**fields, logprobs=True, top_logprobs=3, stream=streams)
    choices = [chunk.choices[0] for chunk in (result if streams else [result])]
    text = "".join((choice.delta if streams else choice.message).content or "" for choice in choices)
    return text, [entry for choice in choices for entry in choice.logprobs.content]


def responses_logprobs(client, question, streams):
    fields = {"model": "base", "input": question, "max_output_tokens": 80, "top_logprobs": 3}
    result = client.responses.create(**fields, include=["message.output_text.logprobs"], stream=streams)
    if streams:
        events = list(result)
        streamed = [entry.logprob for e in events if e.type == "response.output_text.delta" for entry in e.logprobs]
        result = events[-1].response
    (part,) = openai.types.responses.Response.model_validate(result.to_dict()).output[1].content
    assert not streams or streamed == [entry.logprob for entry in part.logprobs]
    return part.text, part.logprobs


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("ask", [chat_logprobs, responses_logprobs])
def test_a_conversations_logprobs_are_those_of_its_answer(client, backend, ask, streams):
    text, entries = ask(client, JAPAN, streams)
    assert text == TOKYO == b"".join(bytes(entry.bytes) for entry in entries).decode()
    said = "<|channel|>analysis<|message|>Thinking with medium effort.<|end|><|start|>assistant"
    tokens = backend.latest.prompt + backend.tokenizer(f"{said}<|channel|>final<|message|>{TOKYO}").input_ids
    expected = backend.scores(tokens[:-1])[-len(entries) :].topk(3).values
    found = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries], device=DEVICE)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)


def test_logprobs_follow_an_answer_that_takes_a_calls_place(client):
    text, entries = chat_logprobs(client, "What is the weather in Oslo?", streams=False)
    assert text and text == b"".join(bytes(entry.bytes) for entry in entries).decode()


def test_a_request_picks_its_adapter_and_its_salt(client, backend):
    assert [model.id for model in client.models.list()] == ["base", client.models.retrieve("tuned").id]
    for model, adapter in (("tuned", "tuned"), ("base", None)):
        reply = client.completions.create(model=model, prompt="a", max_tokens=1, extra_body={"cache_salt": model})
        assert (reply.model, backend.latest.adapter, backend.latest.cache_salt) == (model, adapter, model)


def test_a_checkpoints_sampling_is_the_default(client, backend, monkeypatch):
    own = transformers.GenerationConfig(do_sample=True, min_p=0.25, repetition_penalty=1.5)
    monkeypatch.setattr(backend, "generation_config", own)
    for fields, expected in (({}, (0.25, 1.5)), ({"min_p": 0, "repetition_penalty": 1}, (0, 1))):
        client.completions.create(model="base", prompt="a", max_tokens=1, extra_body=fields)
        assert (backend.latest.sampling.min_p, backend.latest.sampling.repetition_penalty) == expected


def test_usage_has_the_cached_tokens(client):
    client.completions.create(model="base", prompt=[5, 6, 7], max_tokens=1)
    usage = client.completions.create(model="base", prompt=[5, 6, 8], max_tokens=1, n=2).usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens) == (3, 2, 2)
    *_, usage = (client.responses.create(model="base", input=JAPAN, max_output_tokens=1).usage for _ in range(2))
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens


def test_a_full_queue_refuses_and_empties_again(client, monkeypatch):
    monkeypatch.setattr(app, "MAX_WAITING", 4)
    with pytest.raises(openai.RateLimitError, match="limit of 4 choices"):
        client.completions.create(model="base", prompt="a", max_tokens=1, n=5)
    for _ in range(2):
        assert len(client.completions.create(model="base", prompt="a", max_tokens=1, n=4).choices) == 4


def test_an_echo_has_a_limit(client):
    with pytest.raises(openai.BadRequestError, match=r"echo: .* limit of 4194304 tokens"):
        client.completions.create(model="base", prompt=[5] * 1000, max_tokens=0, n=64, echo=True, logprobs=100)
