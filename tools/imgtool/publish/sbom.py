"""An image's bill of materials in CycloneDX, from its lock and its Debian packages."""

import json
import re
from collections.abc import Iterator
from typing import Any

from packageurl import PackageURL

from imgprobe import __version__
from imgprobe.system import dpkg
from imgtool.locks import Package
from imgtool.plan import Plan


def cyclonedx(plan: Plan, name: str, digest: str, dpkg_status: str, os_release: str) -> str:
    """It has no time and no serial number, so the same image always gives the same text."""
    components: dict[str, dict[str, Any]] = {}
    needs: dict[str, set[str]] = {}
    for venv in plan.venvs:
        refs = {package.name: _purl(package) for package in venv.packages}
        for package in venv.packages:
            ref = refs[package.name]
            component = components.setdefault(ref, _python(package))
            component["properties"].append({"name": "imgtool:venv", "value": venv.path})
            needs.setdefault(ref, set()).update(refs[x] for x in venv.requires.get(package.name, ()) if x in refs)
    components.update({each["bom-ref"]: each for each in _debian(dpkg_status, os_release)})
    image = {"type": "container", "bom-ref": digest, "name": name, "version": digest}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "imgtool", "version": __version__}]},
            "component": {**image, "properties": [{"name": "imgtool:platform", "value": plan.platform.docker}]},
        },
        "components": [components[ref] for ref in sorted(components)],
        "dependencies": [{"ref": ref, "dependsOn": sorted(needs[ref])} for ref in sorted(needs)],
    }
    return json.dumps(document, indent=2) + "\n"


def _purl(package: Package) -> str:
    # A scanner would take a local package for whichever public one shares its name.
    kind = "generic" if package.folder else "pypi"
    qualifiers = {}
    if package.git and "file:" not in package.git.url:
        qualifiers["vcs_url"] = f"git+{package.git.url}@{package.git.commit}"
    return PackageURL(kind, name=package.name, version=package.version, qualifiers=qualifiers).to_string()


def _python(package: Package) -> dict[str, Any]:
    ref = _purl(package)
    component: dict[str, Any] = {"type": "library", "bom-ref": ref, "name": package.name, "purl": ref, "properties": []}
    if package.version:
        component["version"] = package.version
    # Where several wheels suit, uv chooses in the build.
    if len(package.files) == 1 and package.files[0].sha256:
        component["hashes"] = [{"alg": "SHA-256", "content": package.files[0].sha256}]
    return component


def _debian(status: str, os_release: str) -> Iterator[dict[str, Any]]:
    system = dict(re.findall(r'^(\w+)="?([^"\n]*)', os_release, re.MULTILINE))
    vendor = system.get("ID", "debian")
    distro = {"distro": f"{vendor}-{system['VERSION_ID']}"} if "VERSION_ID" in system else {}
    for fields in dpkg.installed(status):
        name, version = fields["Package"], fields["Version"]
        qualifiers = {"arch": fields.get("Architecture", "all"), **distro}
        ref = PackageURL("deb", vendor, name, version, qualifiers).to_string()
        yield {"type": "library", "bom-ref": ref, "name": name, "version": version, "purl": ref}
