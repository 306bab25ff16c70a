"""Starts real processes, joined by gloo over loopback as torchrun would join them."""

import multiprocessing
import os
import traceback
from dataclasses import dataclass

from torch.distributed import TCPStore

import sapwood

# Importing torch and transformers takes far longer than a tiny run, so it is done once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.warm"])
PATIENCE = 90  # seconds; only a hang takes this long


@dataclass(frozen=True)
class Ended:
    status: int
    value: object  # what the process returned, or its error's message


def start(environment, action, *arguments):
    reader, writer = CONTEXT.Pipe(duplex=False)
    environment = {"SAPWOOD_CACHE": os.environ.get("SAPWOOD_CACHE", ""), "CUDA_VISIBLE_DEVICES": "", **environment}
    process = CONTEXT.Process(target=_main, args=(writer, environment, action, arguments))
    process.start()
    writer.close()
    return process, reader


def finish(process, reader):
    try:
        assert reader.poll(PATIENCE), "a process hangs"
        value = reader.recv()
    except EOFError:
        value = None
    process.join(PATIENCE)
    return Ended(process.exitcode, value)


def _main(writer, environment, action, arguments):
    os.environ.update(environment)
    try:
        writer.send(action(*arguments))
    except sapwood.SapwoodError as error:
        writer.send(str(error))
        raise SystemExit(2) from None
    except Exception:
        writer.send(traceback.format_exc())
        raise SystemExit(1) from None


def launch(count, action, *arguments):
    """How `action(*arguments)` ended in each of `count` processes."""
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    common |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    started = [start(common | {"RANK": str(i), "LOCAL_RANK": str(i)}, action, *arguments) for i in range(count)]
    try:
        return [finish(*each) for each in started]
    finally:
        for process, _ in started:
            process.kill()


def train_on(count, settings, action=sapwood.train):
    """The run that `count` processes make together."""
    ended = launch(count, action, settings)
    assert not any(each.status for each in ended), "\n".join(str(each.value) for each in ended)
    return ended[0].value
