import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
ALL = "9.0,10.0,10.3"
IMGTOOL = [sys.executable, "-m", "imgtool"]


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def __repr__(self):
        return f"status {self.status}\n{self.stdout[-6000:]}\n{self.stderr[-3000:]}"

    @property
    def report(self):
        return json.loads(self.stdout)

    def findings(self, id=None, **fields):
        wanted = {"id": id, **fields} if id else fields
        return [f for f in self.report["findings"] if all(f[key] == value for key, value in wanted.items())]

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


def imgtool(*arguments, **options):
    return run(*IMGTOOL, *arguments, **options)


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
