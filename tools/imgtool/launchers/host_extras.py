"""What a development container gets from this machine unasked: certificates, downloaded models, and InfiniBand."""

import os
from dataclasses import replace
from pathlib import Path

from imgtool.engine.daemon import Image
from imgtool.launchers.user_container import ContainerSettings, Mount

INFINIBAND = Path("/dev/infiniband")
_CA_BUNDLE = "/.imgtool-ca.pem"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")
# The login is beside these folders, and stays outside the container.
_HUGGING_FACE = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets"}


def added(settings: ContainerSettings, image: Image, ca_bundle: Path | None) -> ContainerSettings:
    """What the user or the image has set is left as it is."""
    given = {**image.env, **settings.env}
    mounts, env = [], dict[str, str]()
    if ca_bundle and (unset := [name for name in _CA_VARIABLES if name not in given]):
        mounts.append(Mount(ca_bundle.resolve(), _CA_BUNDLE, read_only=True))
        env |= dict.fromkeys(unset, _CA_BUNDLE)
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    for variable, name in _HUGGING_FACE.items():
        folder = Path(os.environ.get(variable) or Path(home, name)).expanduser()
        if os.path.isdir(folder) and not {variable, "HF_HOME"} & given.keys():
            mounts.append(Mount(folder.resolve(), target := f"/.huggingface/{name}"))
            env[variable] = target
    devices = sorted(str(each) for each in INFINIBAND.glob("*") if not each.is_dir())
    return replace(settings, mounts=[*mounts, *settings.mounts], env={**env, **settings.env}, devices=devices)
