"""Plans the stage that compiles a package which has no wheel."""

from collections.abc import Sequence

from imgprobe.errors import BadInput
from imgtool.plan.layers import stage_name
from imgtool.plan.model import Layer, Pairs, Part, SourceBuild, Venv
from imgtool.plan.packages import Package

_ENV: dict[str, Pairs] = {
    # This extension is host code only, so it is given no architecture and serves every set.
    "transformer-engine-torch": (
        ("NVTE_PYTORCH_FORCE_BUILD", "TRUE"),  # otherwise it downloads a wheel that no hash covers
        ("NVTE_BUILD_USE_NVIDIA_WHEELS", "1"),
        ("NVTE_NO_LOCAL_VERSION", "1"),
        ("NVTE_FRAMEWORK", "pytorch"),
    ),
}
_PREPARE = {("transformer-engine-torch", "2.21.0"): "te-single-file"}


def plan(package: Package, venv: Venv, needs: Sequence[Package], layers: Sequence[Layer]) -> SourceBuild:
    if not package.sdist:
        raise BadInput(
            f"{package.name} {package.version} has neither a source archive nor a wheel for this platform.",
            "Check that the package index carries all of its files.",
        )
    shared = [layer for layer in layers if layer.large and layer.parts[0].packages[0] in needs]
    in_layers = {layer.parts[0].packages[0] for layer in shared}
    return SourceBuild(
        name=stage_name(f"built-{package.name}"),
        venv=venv,
        source=package.sdist,
        layers=tuple(shared),
        needs=Part(venv, tuple(each for each in needs if each not in in_layers)),
        env=(("PATH", f"{venv.path}/bin:/tools:/usr/local/bin:/usr/bin:/bin"), *_ENV.get(package.name, ())),
        prepare=_PREPARE.get((package.name, package.version)),
    )
