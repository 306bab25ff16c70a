"""An OpenAI-compatible judge on the loopback address, whose verdicts a test decides."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def case_of(question):
    """The JSON object that a question quotes."""
    return json.JSONDecoder().raw_decode(question, question.index("\n\n{\n") + 2)[0]


def by_length(case):
    """Scores an answer by its length, and of two prefers the longer, or else the first."""
    if "answer" in case:
        return f"It will do.\nScore: {min(5, 1 + len(case['answer']))}"
    return f"Winner: {'A' if len(case['answer A']) >= len(case['answer B']) else 'B'}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
        reply = self.server.verdict(case_of(body["messages"][0]["content"]))
        status, content = 200, {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]}
        if isinstance(reply, int):
            status, content = reply, {"error": {"message": f"Not for {self.headers['Authorization']}"}}
        data = json.dumps(reply if isinstance(reply, dict) else content).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            "Retry-After-Ms": 1,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def judge_server(verdict=by_length):
    """`verdict` gives a reply's text, an HTTP status or a whole body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.requests, server.verdict = f"http://127.0.0.1:{server.server_port}/v1", [], verdict
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
