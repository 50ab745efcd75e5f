"""`gptoss-compile`, whose engine leaves what it sees in the working folder as each request arrives."""

import collections
import gc
import json
import sys
from pathlib import Path

import psutil

from gptoss_compile import report
from gptoss_compile.cli import main
from gptoss_compile.engine.requests import Request
from gptoss_compile.engine.scheduler import Scheduler
from gptoss_compile.engine.sequence import Prefix
from gptoss_compile.serving import worker

counts = {"tokens": 0, "preempted": 0}


def state_of(self):
    scheduler, models = self.requests.scheduler, self.requests.engine.model
    held = {"running": len(scheduler), "pages": len(scheduler.cache.users), "held_pages": sum(scheduler.cache.users)}
    gc.collect()
    kinds = collections.Counter(map(type, gc.get_objects()))  # Those from before the server was ready are frozen.
    held |= {"requests": kinds[Request], "prefixes": kinds[Prefix]}
    held["bytes"] = sum(each.memory_info().rss for each in [psutil.Process(), *psutil.Process().children()])
    return report(models.base.model).as_dict() | counts | held


def open_stream(self, pipe, number, asked, stock=worker.Worker._open):
    Path("prompt.json").write_text(json.dumps(asked.prompt))
    if Path("state.json").exists():  # A test asks for it by making the file.
        with self.requests.gate, self.requests.turn:
            Path("state.json").write_text(json.dumps(state_of(self)))
    return stock(self, pipe, number, asked)


def counting(owner, method, name):
    stock = getattr(owner, method)

    def counted(*arguments):
        counts[name] += 1
        return stock(*arguments)

    setattr(owner, method, counted)


worker.Worker._open = open_stream
worker.FEW_STREAMS = 1  # So that any clients at once are paced as a crowd is.
counting(worker.Worker, "_listen", "tokens")
counting(Scheduler, "_preempt", "preempted")

if __name__ == "__main__":
    sys.exit(main())
