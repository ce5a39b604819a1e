"""A stand-in for llama-server. It notes its arguments and requests in the file that `--log` names."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

flags = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))


def note(record):
    with open(flags["--log"], "a") as log:
        print(json.dumps(record), file=log)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"status": "ok"})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(request)
        if "--fail" in flags or self.headers["Authorization"] != f"Bearer {os.environ['LLAMA_API_KEY']}":
            return self.answer(500, {})
        prompt, new = len(request["prompt"]), request["n_predict"]
        timings = {"prompt_n": prompt, "prompt_ms": 10 * prompt, "predicted_ms": 250 * (new - 1)}
        return self.answer(200, {"tokens": [1] * new, "stop_type": "limit", "timings": timings})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if "--crash" in flags:
    sys.exit("failed to load model")
note(flags | {"pid": os.getpid()})
HTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
