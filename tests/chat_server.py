"""An OpenAI-compatible server on loopback, whose replies a test decides."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def chat_server(answer):
    """`answer(request)` gives a reply's text, or a status and a body. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            result = answer(request | {"path": self.path, "key": self.headers["Authorization"]})
            if not isinstance(result, tuple):
                choice = {"index": 0, "message": {"role": "assistant", "content": result}}
                usage = {"prompt_tokens": 10 * len(request["messages"]), "completion_tokens": 3}
                result = 200, json.dumps({"choices": [choice], "usage": usage})
            self.send_response(result[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(result[1].encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
