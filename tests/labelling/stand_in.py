"""A simulated language model behind a chat endpoint on 127.0.0.1."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from helpers import TOPICS

USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


def topic_of(text):
    return next((topic for topic, words in TOPICS.items() if text.split()[0] in words.split()), "billing")


def completion(content, finish_reason="stop", **more):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason} | more
    return {"object": "chat.completion", "choices": [choice], "usage": USAGE}


def error(status, message, **headers):
    return status, {"error": {"message": message}}, headers


@contextmanager
def serving(behave=lambda request, number: None):
    """`behave` may give a body, or a status, a body and headers. The server has `requests`, `headers` and `address`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request["text"] = request["messages"][-1]["content"]
            with lock:
                server.requests.append(request)
                server.headers.append(dict(self.headers))
                number = len(server.requests)
            found = behave(request, number) or completion(json.dumps({"label": topic_of(request["text"])}))
            status, body, headers = found if isinstance(found, tuple) else (200, found, {})
            data = json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        lock, server.requests, server.headers = threading.Lock(), [], []
        server.address = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
