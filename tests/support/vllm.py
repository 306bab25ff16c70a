"""What vLLM 0.33.0 takes and gives, and a proxy that holds `sapwood serve` and its client to that."""

import json
import queue
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl

import httpx
import torch
from jsonschema import Draft202012Validator
from safetensors.torch import save

FACTS = json.loads(Path(__file__).with_name("vllm-0.33.0.json").read_text())


@cache
def validator(route, part):
    return Draft202012Validator({**FACTS["routes"][route].get(part, {}), "$defs": FACTS["$defs"]})


class Proxy:
    """Passes requests on to `behind`. With nothing there it hangs up, as a server that has gone does.

    `tamper(path, body)` may change the body, or give a status and a body to answer with in the server's place.
    """

    def __init__(self, behind, tamper=None, *, checks=False):
        self.behind, self.tamper, self.checks = behind, tamper, checks
        self.paths, self.violations, proxy = [], [], self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                content = self.rfile.read(int(self.headers.get("content-length", 0)))
                with suppress(OSError, httpx.TransportError):
                    if proxy.behind:
                        status, answer = proxy.answer(self.command, self.path, content, self.headers)
                        self.send_response(status)
                        self.end_headers()
                        self.wfile.write(json.dumps(answer).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._http = httpx.Client(trust_env=False, timeout=None, verify=False)
        self._server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 256})(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._http.close()
        assert not self.violations, self.violations[:3]

    def answer(self, method, target, content, headers):
        path, _, query = target.partition("?")
        body = json.loads(content) if headers.get("content-type") == "application/json" else content or None
        self.paths.append(path)
        self._check(f"{method} {path}", "body", body, query)
        status, answer = (self.tamper and self.tamper(path, body)) or self.send(method, target, body)
        if status == 200:
            self._check(f"{method} {path}", "response", answer)
        return status, answer

    def send(self, method, target, body=None):
        given = {"json": body} if isinstance(body, dict) else {"content": body}
        response = self._http.request(method, self.behind + target, **given)
        return response.status_code, response.json()

    def _check(self, route, part, value, query=""):
        if not self.checks:
            return
        if route not in FACTS["routes"]:
            self.violations.append(route)
            return
        allowed = FACTS["routes"][route].get("query", {})
        self.violations += [(route, key) for key, given in parse_qsl(query) if given not in allowed.get(key, ())]
        self.violations += [(route, error.message) for error in validator(route, part).iter_errors(value)]


@contextmanager
def as_vllm(behind, monkeypatch):
    """A checking proxy that takes full weights as vLLM's workers do, from a stand-in for its NCCL group.

    Its `received` has the tensors' names.
    """
    broadcasts, unique_id, joined, state = queue.Queue(), bytes(range(128)), threading.Event(), {"is_open": False}

    def join(given, rank, world_size, device):
        assert (given, rank, world_size) == (unique_id, 0, 3)
        joined.set()
        return SimpleNamespace(broadcast=lambda tensor, src, stream: broadcasts.put(tensor.clone()), destroy=id)

    def tamper(path, body):
        if path == "/server_info":
            model = {"dtype": "torch.float32", "logprobs_mode": "processed_logprobs"}
            return 200, {"vllm_config": {"model_config": model, "weight_transfer_config": {"backend": "nccl"}}}
        if path == "/get_world_size":
            return 200, {"world_size": 2}
        if path == "/init_weight_transfer_engine":
            assert joined.wait(60)
            return 200, {"message": "Weight transfer initialized"}
        if path in ("/start_weight_update", "/finish_weight_update"):
            if state["is_open"] == (path == "/start_weight_update"):
                proxy.violations.append(f"{path} failed, after which several workers answer out of step")
                return 500, {"error": {"message": "out of order"}}
            state["is_open"] ^= True
        if path == "/update_weights":
            info = body["update_info"]
            tensors = {name: broadcasts.get(timeout=60) for name in info["names"]}
            assert [list(each.shape) for each in tensors.values()] == info["shapes"]
            assert [each.dtype for each in tensors.values()] == [getattr(torch, name) for name in info["dtype_names"]]
            proxy.received += tensors
            return proxy.send("POST", path, save(tensors))
        return None

    library = SimpleNamespace(ncclGetUniqueId=lambda: SimpleNamespace(internal=unique_id))
    modules = {
        "vllm.distributed.device_communicators.pynccl_wrapper": SimpleNamespace(NCCLLibrary=lambda: library),
        "vllm.distributed.weight_transfer.nccl_common": SimpleNamespace(uid_init_process_group=join),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    stream = SimpleNamespace(wait_stream=id, synchronize=list)
    cuda = SimpleNamespace(is_available=lambda: True, device=nullcontext, Stream=lambda: stream, default_stream=list)
    monkeypatch.setattr("sapwood.client.weight_transfer.cuda", cuda)
    monkeypatch.setattr("sapwood.client.weight_transfer.find_spec", bool)
    with Proxy(behind, tamper, checks=True) as proxy:
        proxy.received = []
        yield proxy
