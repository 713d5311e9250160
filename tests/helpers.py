import base64
import contextlib
import fcntl
import functools
import http.server
import json
import os
import pty
import re
import socket
import subprocess
import sys
import threading
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

import in_process

CHECKOUT = Path(__file__).parents[1]
ALL = "9.0,10.0,10.3"
IMGTOOL = [sys.executable, "-m", "imgtool"]
ALLOCATES_100_GIB = """
import ctypes, sys
cuda, count, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
cuda.cuInit(0)
cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value, "GPUs in", sys.prefix)
sys.exit(7 if cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(100 << 30)) else 0)
"""
_CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
DEV_HOME = Path(os.environ.get("IMGTOOL_DEV_HOME") or _CACHE_HOME / "imgtool-dev").absolute()


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def __repr__(self):
        said = self.stdout[-3000:]
        if self.stdout.startswith('{\n  "schema"'):
            said = "\n".join(str(f) for f in self.findings() if f["status"] in ("fail", "warn"))
        return f"status {self.status}\n{said}\n{self.stderr[-3000:]}"

    @property
    def report(self):
        return json.loads(self.stdout)

    def findings(self, id=None, **fields):
        wanted = {"id": id, **fields} if id else fields
        # Every report has a check.project, so it is left out unless it is asked for.
        found = [f for f in self.report["findings"] if f["id"] != "check.project" or f["id"] == id]
        return [f for f in found if all(f[key] == value for key, value in wanted.items())]

    def finding(self, id, **fields):
        found = self.findings(id, **fields)
        assert len(found) == 1, self
        return found[0]

    def failures(self):
        return {(f["id"], f["arch"]) for f in self.findings(status="fail")}

    def refused(self, status, *words):
        """An expected error: the status, a short message with these words, and no traceback."""
        assert self.status == status, self
        assert "Traceback" not in self.stderr, self
        assert len(self.stderr.splitlines()) <= 12, self
        for word in words:
            assert word in self.stderr, self


def environment(changes=None):
    """This process's environment with changes, of which None removes a variable."""
    return {name: str(value) for name, value in {**os.environ, **(changes or {})}.items() if value is not None}


def run(*command, env=None, cwd=None, check=False):
    done = subprocess.run(
        [str(word) for word in command],
        env=environment(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=3000,
    )
    result = Result(done.returncode, done.stdout, done.stderr)
    assert not check or result.status == 0, result
    return result


def imgtool(*arguments, env=None, cwd=None, check=False):
    """Runs the command in this process where it can. To test a real process, use `run(*IMGTOOL, ...)`."""
    if not in_process.is_possible(env or {}):
        return run(*IMGTOOL, *arguments, env=env, cwd=cwd, check=check)
    result = Result(*in_process.run([str(word) for word in arguments], environment(env), cwd))
    assert not check or result.status == 0, result
    return result


def in_terminal(command, prompt, typed):
    """Types once the prompt has been shown. Returns the exit status, and all that was shown on one line."""
    outer, terminal = pty.openpty()
    with subprocess.Popen(
        command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment({"CI": "1"})
    ) as job:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(outer, 65536):
                shown += data
                if typed and re.search(prompt, shown, re.DOTALL):
                    os.write(outer, typed.encode())
                    typed = ""
    os.close(outer)
    return job.returncode, " ".join(shown.decode().split())


def docker(*arguments, **options):
    return run("docker", *arguments, check=True, **options).stdout.strip()


def inspect(image):
    return json.loads(docker("image", "inspect", image))[0]


def inside(image, script, *flags):
    return run("docker", "run", "--rm", "--network=none", *flags, image, "sh", "-ec", script)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def uv(*arguments, **options):
    return run(find_uv_bin(), "--quiet", *arguments, check=True, **options)


def lock(folder, **options):
    uv("lock", "--python", sys.executable, cwd=folder, **options)
    return folder


def uv_project(folder, *dependencies, extra="", config=None, **options):
    """A locked project that is no package itself."""
    pyproject = f"""
    [project]
    name = "demo"
    version = "1"
    requires-python = ">=3.11,<3.14"
    dependencies = {json.dumps(dependencies)}
    {extra}
    """
    write_files(folder, {"pyproject.toml": pyproject, **({} if config is None else {"imgtool.toml": config})})
    return lock(folder, **options)


def tiny_wheel(folder, name, version="1", requires=(), tag="py3-none-any", files=None):
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    contents = {
        **({f"{name.replace('-', '_')}.py": f"VERSION = {version!r}\n"} if files is None else files),
        f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    contents[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{stem}.dist-info/RECORD"])
    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as wheel:
        for path, content in contents.items():
            wheel.writestr(zipfile.ZipInfo(path), content)
    return folder / f"{stem}-{tag}.whl"


@contextlib.contextmanager
def serving(folder, login=None, before=lambda path: None):
    """Serves a folder on loopback, to those who give USER:PASSWORD if there is one."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            before(self.path)
            if login and self.headers["Authorization"] != "Basic " + base64.b64encode(login.encode()).decode():
                self.send_response(401)
                self.send_header("WWW-Authenticate", "Basic")
                return self.end_headers()
            return super().send_head()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(ready, seconds=120):
    deadline = time.monotonic() + seconds
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextlib.contextmanager
def file_lock(path, exclusive=True):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def build_log(result):
    return "".join(Path(path).read_text() for path in re.findall(r"The whole log is (.*)", result.stderr))


def steps_that_ran(result):
    """The titles of the RUN steps that printed something, as none does that comes from a cache."""
    titles, ran = {}, set()
    # A build may run buildx several times, and each run numbers its steps from 1.
    for number, text in re.findall(r"^(#\d+) (.*)", build_log(result), re.MULTILINE):
        if text.startswith(("[", "exporting to", "importing cache")):
            titles[number] = text
        elif re.match(r"\d+\.\d+ ", text) and "] RUN " in titles.get(number, ""):
            ran.add(titles[number])
    return ran


def git_commit(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=test"], ["update-server-info"]):
        run(*git, *arguments, check=True)
    return folder
