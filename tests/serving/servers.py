"""A real server process on localhost, and the model that speaks harmony."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import pytest
import transformers

from gptoss_compile.cli import SMALL_MODEL

HAS_SERVER = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
needs_server = pytest.mark.skipif(not HAS_SERVER, reason="needs transformers 5.27")
SMALL_HARMONY = Path(__file__).parents[1] / "small_harmony"


def with_published_template(folder):
    """A copy of the small model that was taught a few harmony conversations."""
    from trl.chat_template_utils import gptoss_chat_template

    shutil.copytree(SMALL_HARMONY, folder)
    (folder / "chat_template.jinja").write_text(gptoss_chat_template)
    return str(folder)


class Server:
    def __init__(self, folder, url, checkpoint):
        import openai

        self.folder, self.url, self.checkpoint = folder, url, checkpoint
        self.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120)
        self.model, *self.adapters = (model.id for model in self.client.models.list())
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.when_ready = self.state()

    def post(self, route, body):
        """The status and text for a body that the `openai` client might not send."""
        address = urllib.parse.urlsplit(self.url)
        with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=120)) as connection:
            connection.request("POST", f"{address.path}/{route}", json.dumps(body) if isinstance(body, dict) else body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def hang_up(self, route, body, stage):
        """At stage 1 as soon as the request is sent, and at stage 2 once its response has begun."""
        address = urllib.parse.urlsplit(self.url)
        with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=120)) as connection:
            connection.request("POST", f"{address.path}/{route}", json.dumps(body))
            if stage == 2:
                connection.getresponse().close()

    def prompt_tokens(self):
        """Of the latest request, as they reached the model's process."""
        return json.loads((self.folder / "prompt.json").read_text())

    def prompt(self):
        return self.tokenizer.decode(self.prompt_tokens())

    def state(self):
        """The model's report, with how many requests are running and how many tokens have been generated."""
        (file := self.folder / "state.json").touch()
        self.client.completions.create(model=self.model, prompt="a b", max_tokens=1, temperature=0)
        state = json.loads(file.read_text())
        file.unlink()
        return state


@contextlib.contextmanager
def running(folder, checkpoint, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = [sys.executable, Path(__file__).with_name("watched_server.py"), "serve"]
    command += [checkpoint, *flags] if checkpoint else flags
    with subprocess.Popen([*command, "--host", address[0], "--port", str(address[1])], cwd=folder) as process:
        try:
            deadline = time.monotonic() + 400
            while True:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(address):
                    break
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield Server(folder, "http://{}:{}/v1".format(*address), checkpoint or SMALL_MODEL)
        finally:
            process.terminate()
