"""Serve sentence embeddings from what embeddings_export.py saved. It needs tokenizers, NumPy and drypoint-runtime.

python examples/embeddings_serve.py minilm
curl localhost:8000 -d '["A cat sits on the mat.", "A kitten is on the rug."]'
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tokenizers import Tokenizer

from drypoint import runtime

MAX_BYTES, BATCH = 1 << 20, 32


class Embedder:
    """Threads may share one: the model releases the GIL while it runs."""

    def __init__(self, folder):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on
        self.model = runtime.load(folder / "model.dry")

    def __call__(self, sentences):
        vectors = []
        for start in range(0, len(sentences), BATCH):
            encoded = self.tokenizer.encode_batch(sentences[start : start + BATCH])
            vectors += self.model([item.ids for item in encoded], [item.attention_mask for item in encoded]).tolist()
        return vectors


def make_server(embed, port):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                size = int(self.headers.get("Content-Length", 0))
                if not 0 < size <= MAX_BYTES:
                    raise ValueError(f"send from 1 to {MAX_BYTES} bytes")
                sentences = json.loads(self.rfile.read(size))
                if not isinstance(sentences, list) or not all(isinstance(item, str) for item in sentences):
                    raise ValueError("send a JSON list of strings")
                status, answer = 200, embed(sentences)
            except (ValueError, TypeError) as error:
                status, answer = 400, {"error": str(error)}
            body = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    with make_server(Embedder(options.folder), options.port) as server:
        print(f"POST a JSON list of sentences to http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
