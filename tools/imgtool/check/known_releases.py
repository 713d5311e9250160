"""What is known of torch and CUDA releases. Triton's releases and drivers are in imgprobe."""

from dataclasses import dataclass

from imgprobe.versions import Version

# From the wheels on PyPI.
NEWEST_TORCH = (2, 16)
FIRST_TORCH_WITH_CUDA_ON_ARM = (2, 11)

# Their -cu12 and -cu13 wheels write the same paths. The toolkit's own libraries do not, and may stand side by side.
SAME_PATH = ("nvidia-cudnn", "nvidia-cusparselt", "nvidia-nccl", "nvidia-nvshmem", "transformer-engine")

# These wheels contain no code of their own. The packages that do come with their extras.
META_PACKAGES = {"transformer-engine": ("transformer-engine-cu12", "transformer-engine-cu13")}

# These run nvcc when they are used. Each maps to the packages that spare it the toolkit: built kernels, or a wheel
# that it finds by itself.
RUN_NVCC = {
    "deepspeed": (),
    "deep-gemm": (),
    "flashinfer-python": ("flashinfer-jit-cache",),
    "pycuda": (),
    "tilelang": ("nvidia-cuda-nvcc",),
}
# In these releases, importing DeepSpeed on a GPU asks for nvcc's version.
DEEPSPEED_IMPORT_NEEDS_NVCC = ((0, 14, 2), (0, 19))

# torchvision 0.N and torchaudio 2.N are released with a torch 2.x. Each has its major version, what its minor version
# adds to torch's, and the first torch from which it uses the stable ABI and so also works with later ones.
_COMPANIONS = {"torchvision": (0, 15, 14), "torchaudio": (2, 0, 11)}


@dataclass(frozen=True)
class Companion:
    torch: Version
    """The release is compiled for this torch."""
    exact: bool
    """This is true if the release works with no later torch."""


def companion_torch(name: str, version: Version) -> Companion | None:
    if name not in _COMPANIONS or len(version) < 2:
        return None
    major, offset, first_stable = _COMPANIONS[name]
    minor = version[1] - offset
    if version[0] != major or not 0 <= minor <= first_stable:
        return None
    return Companion((2, minor), exact=minor < first_stable)


def companion_release(name: str, torch: Version) -> Version | None:
    """Return a release of the package that works with this torch."""
    major, offset, first_stable = _COMPANIONS[name]
    return (major, min(torch[1], first_stable) + offset) if torch[0] == 2 else None


def differ_in_launch_macro(part: Version, nvcc: Version) -> bool:
    """NVVM generates calls of a macro in the crt headers, and that macro gained an argument in CUDA 13.1."""
    return (part < (13, 1)) != (nvcc < (13, 1))


def differ_in_nvvm_options(nvvm: Version, nvcc: Version) -> bool:
    """Return whether nvcc passes an option that this older NVVM does not know."""
    return nvvm < (13, 2) and nvcc >= (13, 3)
