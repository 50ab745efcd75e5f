import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

from gptoss_compile.cli import PROMPT, SMALL_MODEL, main
from helpers import DEVICE, small_stock

HAS_SERVER = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
needs_server = pytest.mark.skipif(not HAS_SERVER, reason="needs transformers 5.27")


@contextlib.contextmanager
def client_of_a_server(folder, *flags):
    import openai

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = [sys.executable, Path(__file__).with_name("watched_server.py"), "serve", *flags]
    with subprocess.Popen([*command, "--host", address[0], "--port", str(address[1])], cwd=folder) as server:
        try:
            deadline = time.monotonic() + 400
            while True:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(address):
                    break
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.5)
            yield openai.OpenAI(base_url="http://{}:{}/v1".format(*address), api_key="none", max_retries=0)
        finally:
            server.terminate()


@needs_server
@pytest.mark.parametrize(
    ("flags", "attention"),
    [
        ([], "sink_attention"),
        pytest.param(
            [SMALL_MODEL, "--continuous-batching", "--cb-num-blocks", "16"], "paged_attention", marks=pytest.mark.slow
        ),
    ],
)
def test_an_openai_client_gets_stocks_answer_as_a_stream(tmp_path, flags, attention):
    tokenizer, chat = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL), [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
    expected = small_stock(dtype=torch.float32).generate(**inputs, max_new_tokens=20, do_sample=False)
    with client_of_a_server(tmp_path, *flags, "--dtype", "float32") as client:
        ask = {"model": SMALL_MODEL, "messages": chat, "max_tokens": 20, "temperature": 0}
        client.chat.completions.create(**ask)
        for mark in tmp_path.glob("*.ran"):  # Checking the patterns runs the ops too.
            mark.unlink()
        pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**ask, stream=True)]
    assert len(pieces) > 5 and "".join(pieces) == tokenizer.decode(expected[0, inputs.input_ids.shape[1] :])
    assert {mark.stem for mark in tmp_path.glob("*.ran")} >= {attention, "add_rms_norm", "mxfp4_moe"}


def test_errors_are_one_line(tmp_path, capsys):
    assert main(["serve", str(tmp_path / "nothing")]) == 1
    cause = "there is no folder" if HAS_SERVER else "serve needs transformers 5.27"
    assert capsys.readouterr().err.startswith(f"gptoss-compile: {cause}")
