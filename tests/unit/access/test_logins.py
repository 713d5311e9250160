"""Logins reach a build's downloads, each only where uv would send it, and no file or log."""

import base64
import contextlib
import functools
import hashlib
import http.server
import runpy
import sys
import threading

import pytest

from helpers import CHECKOUT, run, tiny_wheel, uv, write_files
from imgprobe.masking import mask_secrets
from imgtool.access import indexes
from imgtool.locks import File, Package, pylock

LOGINS = {"a": "me@corp.example:first#1", "b": "team:second"}


@pytest.fixture(autouse=True)
def _no_logins_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("UV_CREDENTIALS_DIR", str(tmp_path / "credentials"))


@contextlib.contextmanager
def two_indexes(folder):
    """Yields a server's address, and the Authorization header of each request. Each top folder has its own login."""
    seen = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            seen.append(self.headers["Authorization"])
            login = LOGINS.get(self.path.split("/")[1])
            if login and seen[-1] != "Basic " + base64.b64encode(login.encode()).decode():
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="index"')
                return self.end_headers()
            return super().send_head()

        def log_message(self, *arguments):
            pass

    for name in (*LOGINS, "public"):
        tiny_wheel(folder / name / "files", name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def wheel(host, name):
    return f"http://{host}/{name}/files/{name}-1-py3-none-any.whl"


def lend(folder, monkeypatch, urls):
    """Gives this process only what a build would have."""
    write_files(folder, {"secret": indexes.access(None).netrc(urls)})
    monkeypatch.setenv("NETRC", str(folder / "secret"))
    monkeypatch.setenv("UV_CREDENTIALS_DIR", str(folder / "none"))
    monkeypatch.setenv("UV_INDEX", "")


def fetch(folder, url):
    return run("sh", CHECKOUT / "docker/runtime/fetch", folder / "fetched", url)


def test_two_indexes_on_one_host_keep_their_own_logins(tmp_path, monkeypatch):
    with two_indexes(tmp_path / "served") as (host, _):
        monkeypatch.setenv("UV_INDEX", f"http://me@corp.example:first%231@{host}/a/simple")
        uv("auth", "login", f"http://{host}/b/simple", "--username=team", "--password=second")
        urls = {name: wheel(host, name) for name in LOGINS}
        assert "second" not in indexes.access(None).netrc([urls["a"]])
        assert indexes.access(None).redact("first#1 second") == "**** ****"
        lend(tmp_path, monkeypatch, urls.values())
        assert [fetch(tmp_path, url).status for url in urls.values()] == [0, 0]

        runpy.run_path(str(CHECKOUT / "docker/runtime/install_wheels.py"))["lend_logins"]()
        packages = [
            Package(name, "1", f"http://{host}/{name}/simple", (File(url, None),)) for name, url in urls.items()
        ]
        write_files(tmp_path, {"pylock.toml": pylock(packages)})
        install = ["pip", "install", "--no-cache", "--no-config", "--python", sys.executable, "--target=site"]
        uv(*install, "--preview-features=pylock", "-r", "pylock.toml", cwd=tmp_path)
    assert sorted(path.name for path in (tmp_path / "site").glob("*.py")) == ["a.py", "b.py"]


def test_the_default_login_of_netrc_goes_only_to_a_server_that_asks(tmp_path, monkeypatch):
    write_files(tmp_path, {"netrc": "machine other.example login x password y\ndefault login team password second\n"})
    with two_indexes(tmp_path / "served") as (host, seen):
        lend(tmp_path, monkeypatch, [wheel(host, "b")])
        assert (tmp_path / "secret").read_text() == "default login team password second\n"
        assert fetch(tmp_path, wheel(host, "public")).status == 0
        assert seen == [None]
        assert fetch(tmp_path, wheel(host, "b")).status == 0


def test_git_keeps_its_netrc_login_on_the_host_of_an_index(tmp_path, monkeypatch):
    write_files(tmp_path, {"netrc": "machine git.example login me password for-git"})
    access = indexes.access(None, extra_urls=["https://ci:for-wheels@git.example/wheels/simple"])
    assert access.netrc(["https://git.example/team/a.git", "https://git.example/wheels/files/a.whl"]).splitlines() == [
        "#login https://git.example/wheels/ https://ci:for-wheels@git.example/wheels/",
        "machine git.example login me password for-git",
    ]


@pytest.mark.parametrize("login", ["me@corp.example:hunter2", "git@corp.example:hunter2", "me:it's@2", "token"])
def test_a_login_is_removed_from_files_and_masked_in_logs(login):
    text = 'urls = ["http://one.example","https://{}two.example/@scope/simple"] # ssh://git@host/a, me@corp.example'
    assert indexes.without_logins(text.format(f"{login}@").encode()).decode() == text.format("")
    assert mask_secrets(text.format(f"{login}@"), []) == text.format("****@")


def test_a_token_in_a_mirror_reaches_a_step_and_not_its_log(tmp_path, monkeypatch):
    token = "made*up$7[0k3n]"
    for variable in ("UV_DEFAULT_INDEX", "UV_PYTHON_INSTALL_MIRROR"):
        monkeypatch.setenv(variable, f"https://mirror.example/{token}/simple")
    env = {"UV_DEFAULT_INDEX": indexes.default(None), "UV_PYTHON_INSTALL_MIRROR": indexes.python_mirror()}
    assert token not in str(env)
    lend(tmp_path, monkeypatch, env.values())
    step = 'echo "$UV_DEFAULT_INDEX $UV_PYTHON_INSTALL_MIRROR $1" | tee seen; exit 7'
    online = ["sh", CHECKOUT / "docker/runtime/online", "sh", "-c", step, "-", env["UV_DEFAULT_INDEX"]]
    result = run(*online, env=env, cwd=tmp_path)
    assert (tmp_path / "seen").read_text().count(token) == 3
    assert (result.status, result.stdout.count("${UV_")) == (7, 3)
    assert "#value NAME VALUE" in run(*online, env={**env, "NETRC": None}, cwd=tmp_path).stderr


def test_a_download_is_checked_with_any_kind_of_hash(tmp_path):
    write_files(tmp_path, {"netrc": ""})
    file = tiny_wheel(tmp_path, "a")
    for algorithm in ("sha512", "sha384", "md5"):
        right = hashlib.new(algorithm, file.read_bytes()).hexdigest()
        for digest in (right, "0" * len(right)):
            checksum = File.hashed(file.as_uri(), {algorithm: digest}).checksum
            result = run("sh", CHECKOUT / "docker/runtime/fetch", tmp_path / "fetched", file.as_uri(), checksum)
            assert (result.status == 0) == (digest == right)
