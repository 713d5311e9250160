"""A project that is full of made-up secrets goes through every command, and none of them is kept or shown."""

import gzip
import hashlib
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from helpers import docker, git_commit, imgtool, inside, inspect, serving, tiny_wheel, write_files

pytestmark = [
    pytest.mark.engine,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("mksquashfs"), reason="needs squashfs-tools"),
]

# Every secret begins with this, so one search finds any of them.
MARK = "Zq7x9w"
KEY = "-----BEGIN {0}-----\n<{1}>\n-----END {0}-----\n"
TRACKED = {
    ".gitmodules": '[submodule "a"]\npath = a\nurl = https://me:<submodule>@localhost/a.git\n',
    "keys/deploy.pem": KEY.format("PRIVATE KEY", "pem"),
    "launch.sh": "export WANDB_API_KEY=<script>\n",
    "train.py": "if __name__ == '__main__':\n    import data_that_the_image_lacks\n",
    "requirements.txt": "--index-url http://HOST/${INDEX_TOKEN}/simple\nfirst\n-r more.txt\n"
    "second @ http://HOST/second-1-py3-none-any.whl?private_token=${WHEEL}\n",
    "Dockerfile": """FROM debian:13-slim
ARG HF_TOKEN
ARG OTHER
ENV WANDB_KEY=<wandb> PGPASSWORD=<postgres> COPIED=$HF_TOKEN ALSO=$OTHER
ENV GITHUB_PAT <github>
RUN wandb login <login>
RUN curl -u me:<curl> http://localhost/a -o /a
LABEL source=https://me:<label>@localhost/
CMD ["python", "train.py", "--hf-token=<flag>"]
""",
}
UNTRACKED = {
    ".ssh/id_ed25519": KEY.format("OPENSSH PRIVATE KEY", "ssh"),
    ".aws/credentials": "[default]\naws_secret_access_key = <aws>\n",
    ".cache/huggingface/token": "<hub>",
    ".docker/config.json": '{"auths": {"localhost": {"auth": "<docker>"}}}',
    ".kube/config": "users:\n- user: {token: <kube>}\n",
    ".npmrc": "//localhost/:_authToken=<npm>\n",
    "_netrc": "machine localhost login me password <netrc>\n",
    "secrets.env": "A=<env>\n",
    "gcp.json": '{"private_key": "' + KEY.format("PRIVATE KEY", "gcp").replace("\n", "\\n") + '"}',
    "private/notes": "<ignored>",
    "Dockerfile.dockerignore": "private\n",
}
BY_HAND = """ENV GH_PAT=<pat> DB_PASS="a <db>"
ARG NGC_KEY=<history>
RUN true --api-key <run>
CMD ["a", "--token", "<cmd>"]"""
OWN_CONFIG = """
[secrets]
data = { env = "DATA" }
[steps]
final = ["cat /run/secrets/data"]
"""


def secret(name):
    return MARK + hashlib.sha256(name.encode()).hexdigest()[:34]


def contents(saved):
    """Yield the image's config and manifests, and each layer unpacked."""
    with tarfile.open(saved) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            content = tar.extractfile(member).read()
            assert not content.startswith(b"\x28\xb5\x2f\xfd"), "a layer is zstd, which this test cannot read"
            yield member.name, gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def test_no_secret_reaches_a_layer_a_label_a_log_or_a_file(base, registry, new_tag, derive, tmp_path):
    used, shown = set(), []

    def seeded(text):
        used.update(re.findall(r"<(\w+)>", text))
        return re.sub(r"<(\w+)>", lambda match: secret(match[1]), text).replace("HOST", host)

    def do(*arguments):
        result = imgtool(*arguments, "--verbose", cwd=project, env=env, check=True)
        shown.append((arguments[0], (result.stdout + result.stderr).encode()))
        return result

    project, served, tag = tmp_path / "project", tmp_path / "served", new_tag(f"{registry}/leaks")
    tiny_wheel(served / secret("index") / "simple/first", "first")
    tiny_wheel(served, "second")
    tiny_wheel(served, "third")
    with serving(served) as host:
        env = {"INDEX_TOKEN": seeded("<index>"), "WHEEL": seeded("<wheel>"), "DATA": seeded("<mounted>")}
        write_files(project, {name: seeded(text) for name, text in TRACKED.items()})
        (project / "more.txt").write_text(seeded("third @ http://me:<utf16>@HOST/third-1-py3-none-any.whl\n"), "utf-16")
        write_files(git_commit(project), {name: seeded(text) for name, text in UNTRACKED.items()})
        seeds = set(project.rglob("*"))

        do(
            "init",
            "--arch=9.0",
            f"--base={base}",
            *seeded("--build-arg HF_TOKEN=<arg> --build-arg OTHER=<other>").split(),
        )
        config = project / "imgtool.toml"
        config.write_text(f'compression = "gzip"\n{config.read_text()}{OWN_CONFIG}')
        do("lock")
        built = do("build", "--tag", tag, "--push", "--export=train.sqsh", "--sbom=sbom")
        do("verify", tag, "--probe=commands", "--report=report")
        first = inspect(tag)["RootFS"]
        do("build", "--tag", tag, "--no-verify")
    assert inspect(tag)["RootFS"] == first, "the export, the SBOM or the report went into the second image"
    assert "keys/deploy.pem" in built.stderr
    assert inside(tag, "python -c 'import first, second, third' && ls train.py").status == 0

    other = derive(tag, seeded(BY_HAND))
    assert "NGC_KEY=****" in do("inspect", other, "--json").stdout
    assert "DB_PASS" in do("diff", tag, other, "--json").stdout
    do("diff", tag, other, "--markdown")
    assert len(used) >= 30

    docker("save", tag, "--output", tmp_path / "saved.tar")
    written = {*project.rglob("*"), *Path(os.environ["IMGTOOL_CACHE_DIR"]).rglob("*")} - seeds
    assert {"pylock.toml", "train.sqsh", "report.json"} <= {path.name for path in written}
    files = ((str(path), path.read_bytes()) for path in written if path.is_file())
    leaks = {
        (place, name)
        for group in (shown, files, contents(tmp_path / "saved.tar"))
        for place, content in group
        if MARK.encode() in content or MARK.encode("utf-16-le") in content
        for name in used
        if secret(name).encode() in content.replace(b"\0", b"")
    }
    assert not leaks
