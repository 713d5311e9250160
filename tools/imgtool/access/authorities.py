"""Adds the certificate authorities of --ca-bundle, or of Docker's certs.d, to those that this machine trusts."""

import hashlib
import os
import re
import ssl
from pathlib import Path

from requests.utils import DEFAULT_CA_BUNDLE_PATH

from imgprobe import files
from imgprobe.errors import BadInput
from imgtool import resources
from imgtool.config import config_file

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def extended(*bundles: Path) -> Path:
    """Return a file with both, since uv, curl, git and apt each take one file in place of all that they trust."""
    if not (added := [each for bundle in bundles for each in _certificates(bundle)]):
        raise BadInput(
            f"The CA bundle {bundles[0]} has no PEM certificate.",
            "Give --ca-bundle a file of PEM certificates. `openssl x509 -inform der -in FILE` converts a binary one.",
        )
    system = ssl.get_default_verify_paths().cafile
    usual = (system, os.environ.get("REQUESTS_CA_BUNDLE"), DEFAULT_CA_BUNDLE_PATH)
    trusted = [each for path in usual if path for each in _certificates(Path(path))]
    content = "".join(f"{each}\n" for each in dict.fromkeys([*added, *trusted])).encode()
    path = resources.cache_folder("authorities") / f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
    files.write(path, content)
    return path


def _certificates(path: Path) -> list[str]:
    """A private key in the same file is passed over."""
    try:
        data = path.read_bytes()
    except OSError:
        return []
    return _CERTIFICATE.findall(config_file.decode(data, "ignore").replace("\r", ""))
