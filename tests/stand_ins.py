"""Stand-ins for a Docker engine, a registry and a GPU's report. The first two keep everything in memory."""

import contextlib
import hashlib
import http.server
import json
import re
from urllib.parse import parse_qs, urlsplit

from helpers import imgtool
from servers import serving_in_thread


def digest_of(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


@contextlib.contextmanager
def _serving(answer):
    """`answer` takes the request, and returns a status, a body and any headers. This yields the address."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def serve(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            self.query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
            self.path = urlsplit(self.path).path
            status, body, *headers = answer(self)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in [("Content-Length", len(body)), *headers]:
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(b"" if self.command == "HEAD" else body)
            getattr(self, "when_sent", lambda: None)()

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

        def log_message(self, *arguments):
            pass

    with serving_in_thread(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        yield f"127.0.0.1:{server.server_address[1]}"


@contextlib.contextmanager
def engine(routes, api="1.45"):
    """`routes` maps patterns such as "GET /info" to a body, or to a function of the request. Yields DOCKER_HOST."""

    def answer(request):
        asked = f"{request.command} {request.path.removeprefix(f'/v{api}')}"
        for pattern, body in {"GET /version": {"ApiVersion": api}, "GET /_ping": b"OK", **routes}.items():
            if re.fullmatch(pattern, asked):
                return 200, body(request) if callable(body) else body
        return 404, {"message": f"no {asked}"}

    with _serving(answer) as address:
        yield f"tcp://{address}"


@contextlib.contextmanager
def registry():
    """Yields its address, and what it has by paths such as app/manifests/v1 and app/blobs/DIGEST."""
    held = {}

    def answer(request):
        path, query = request.path.removeprefix("/v2/"), request.query
        repository = re.split("/(manifests|blobs)/", path)[0]
        if request.command == "POST":
            if linked := held.get(f"{query.get('from')}/blobs/{query.get('mount')}"):
                held[f"{repository}/blobs/{query['mount']}"] = linked
                return 201, b""
            return 202, b"", ("Location", f"{request.path}one?state=a")
        if request.command == "PUT" and "/blobs/" in path:
            assert query == {"state": "a", "digest": digest_of(request.body)}
            held[f"{repository}/blobs/{query['digest']}"] = request.body
            return 201, b""
        if request.command == "PUT":
            needed = re.findall(r"sha256:\w+", request.body.decode())
            if not all({f"{repository}/{kind}/{x}" for kind in ("blobs", "manifests")} & held.keys() for x in needed):
                return 400, {"errors": [{"code": "MANIFEST_BLOB_UNKNOWN"}]}
            held[path] = held[f"{repository}/manifests/{digest_of(request.body)}"] = request.body
            return 201, b""
        return (200, held[path]) if path in held else (404, {"errors": [{"code": "MANIFEST_UNKNOWN"}]})

    with _serving(answer) as address:
        yield address, held


def promote(folder, reference, *tags, env=None):
    """Promotes with a report that the digest passed on an H100."""
    seen = {"status": "pass", "subject": "", "message": ""}
    tie = {"id": "check.image", "arch": None, "level": "read", "evidence": {"digests": [reference.partition("@")[2]]}}
    # There is no GPU here, so this stands in for what one would report.
    findings = [{**seen, **tie}, {**seen, "id": "triton.run", "arch": "9.0", "level": "ran-on-gpu"}]
    (folder / "report.json").write_text(json.dumps({"schema": 1, "ok": True, "findings": findings}))
    flags = [f"--tag={tag}" for tag in tags]
    return imgtool("promote", reference, *flags, "--report", folder / "report.json", "--json", env=env)
