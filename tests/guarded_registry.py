"""Stands before a real registry as hosted ones do: with TLS, tokens, and rules about who may write what."""

import base64
import contextlib
import http.client
import http.server
import json
import ssl
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from helpers import run
from servers import serving_in_thread


@dataclass
class Rules:
    address: str = ""
    needs_login: bool = False
    """The user `writer` may then push, and anyone may read."""
    expiries: int = 0
    """The token is found to have expired for this many writes of a manifest."""
    fixed_tags: set = field(default_factory=set)
    absent_repositories: set = field(default_factory=set)


def certificate(folder):
    """Return the files of a certificate for localhost, which is its own authority, and of its key."""
    files = folder / "ca.crt", folder / "key.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=DNS:localhost"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, "-out", files[0], "-keyout", files[1])
    return files


@contextlib.contextmanager
def guarding(upstream, tls_files=None):
    rules, scheme = Rules(), "https" if tls_files else "http"

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self, status, body, headers=()):
            self.send_response(status)
            for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def refuse(self, status, code, message, challenge=""):
            realm = f'Bearer realm="http://127.0.0.1:{tokens.server_address[1]}/token",service="test"{challenge}'
            body = json.dumps({"errors": [{"code": code, "message": message}]}).encode()
            headers = {"Content-Type": "application/json", **({"WWW-Authenticate": realm} if status == 401 else {})}
            self.answer(status, body, headers)

        def serve(self):
            body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            path, given = urlsplit(self.path).path, self.headers.get("Authorization", "")
            writes = self.command not in ("GET", "HEAD")
            writes_manifest = writes and "/manifests/" in path
            if path == "/token":
                user = base64.b64decode(given.removeprefix("Basic ")).decode().partition(":")[0]
                user = "writer" if b"username=writer" in body else user or "nobody"
                self.answer(200, json.dumps({"token": user, "access_token": user}).encode())
            elif rules.needs_login and not given:
                self.refuse(401, "UNAUTHORIZED", "authentication required")
            elif rules.needs_login and writes and given != "Bearer writer":
                self.refuse(403, "DENIED", "requested access to the resource is denied")
            elif any(path.startswith(f"/v2/{name}/") for name in rules.absent_repositories):
                self.refuse(404, "NAME_UNKNOWN", "The repository does not exist in the registry")
            elif writes_manifest and rules.expiries:
                rules.expiries -= 1
                self.refuse(401, "UNAUTHORIZED", "the token has expired", ',error="invalid_token"')
            elif writes_manifest and path.rpartition("/")[2] in rules.fixed_tags:
                self.refuse(400, "TAG_INVALID", "The tag exists and cannot be overwritten, since it is immutable")
            else:
                with contextlib.closing(http.client.HTTPConnection(upstream)) as connection:
                    connection.request(self.command, self.path, body, {**self.headers, "X-Forwarded-Proto": scheme})
                    reply = connection.getresponse()
                    headers = [pair for pair in reply.getheaders() if pair[0] != "Transfer-Encoding"]
                    self.answer(reply.status, reply.read(), headers)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = serve

        def log_message(self, *arguments):
            pass

    # Docker accepts any certificate from a registry on loopback, but not from the server of its tokens.
    server, tokens = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
    if tls_files:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*tls_files)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    rules.address = f"{'localhost' if tls_files else '127.0.0.1'}:{server.server_address[1]}"
    with serving_in_thread(server), serving_in_thread(tokens):
        yield rules
