# demo for 9.0,10.0,10.3 on linux/arm64, rendered by imgtool.
#
# Build it with `docker buildx build DIR`. Two secrets are optional:
#   --secret id=ca,src=FILE      a CA bundle, for a mirror signed by a private authority
#   --secret id=netrc,src=FILE   credentials for package indexes

# The compilers that Triton, torch and nvcc call at run time.
FROM debian:13-slim AS system
USER root
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    /tools/apt-install ca-certificates curl g++ unzip # imgtool-step

# Wheels are installed on the builder's own CPU, which needs no emulation.
FROM --platform=$BUILDPLATFORM debian:13-slim AS native-system
USER root
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    /tools/apt-install ca-certificates curl g++ unzip # imgtool-step

FROM native-system AS uv-amd64
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/online,target=/tools/online \
    --mount=type=bind,source=tools/fetch,target=/tools/fetch \
    /tools/online /tools/fetch /tmp/uv.whl https://files.example/uv-x86_64.whl \
        0000000000000000000000000000000000000000000000000000000000000000 \
    && unzip -qj /tmp/uv.whl '*/scripts/uv*' -d /uv # imgtool-step

FROM native-system AS uv-arm64
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/online,target=/tools/online \
    --mount=type=bind,source=tools/fetch,target=/tools/fetch \
    /tools/online /tools/fetch /tmp/uv.whl https://files.example/uv-aarch64.whl \
        0000000000000000000000000000000000000000000000000000000000000000 \
    && unzip -qj /tmp/uv.whl '*/scripts/uv*' -d /uv # imgtool-step

FROM uv-$BUILDARCH AS native-uv

FROM system AS python
COPY --from=uv-arm64 /uv/ /usr/local/bin/
ENV UV_PYTHON_INSTALL_DIR=/opt/python
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/online,target=/tools/online \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    --mount=type=bind,source=tools/provide-python,target=/tools/provide-python \
    /tools/online /tools/provide-python 3.13 3.13 # imgtool-step

FROM native-system AS native-python
COPY --from=native-uv /uv/ /usr/local/bin/
ENV UV_PYTHON_INSTALL_DIR=/opt/python
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/online,target=/tools/online \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    --mount=type=bind,source=tools/provide-python,target=/tools/provide-python \
    /tools/online /tools/provide-python 3.13 3.13 # imgtool-step

FROM native-python AS tools
ENV PATH="/tools:$PATH"
COPY tools/online tools/fetch tools/unpack tools/install_wheels.py /tools/

FROM python AS packages

FROM tools AS wheel-torch-2.15.0
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-turn-0,target=/run/imgtool-turn,sharing=shared \
    --mount=type=bind,source=locks/wheel-torch-2.15.0,target=/locks \
    online /opt/imgtool/python /tools/install_wheels.py --machine=aarch64 /opt/venv=/locks/pylock.default.toml # imgtool-step

FROM tools AS wheel-triton-3.9.0
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-turn-0,target=/run/imgtool-turn,sharing=shared \
    --mount=type=bind,source=locks/wheel-triton-3.9.0,target=/locks \
    online /opt/imgtool/python /tools/install_wheels.py --machine=aarch64 /opt/venv=/locks/pylock.default.toml # imgtool-step

FROM tools AS bucket-cuda-0
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-turn-0,target=/run/imgtool-turn,sharing=shared \
    --mount=type=bind,source=locks/bucket-cuda-0,target=/locks \
    online /opt/imgtool/python /tools/install_wheels.py --machine=aarch64 /opt/venv=/locks/pylock.default.toml # imgtool-step

FROM tools AS bucket-cuda-1
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-turn-0,target=/run/imgtool-turn,sharing=shared \
    --mount=type=bind,source=locks/bucket-cuda-1,target=/locks \
    online /opt/imgtool/python /tools/install_wheels.py --machine=aarch64 /opt/venv=/locks/pylock.default.toml # imgtool-step

FROM tools AS bucket-small-1
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-turn-0,target=/run/imgtool-turn,sharing=shared \
    --mount=type=bind,source=locks/bucket-small-1,target=/locks \
    online /opt/imgtool/python /tools/install_wheels.py --machine=aarch64 /opt/venv=/locks/pylock.default.toml # imgtool-step

FROM tools AS bucket-small-3
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-turn-0,target=/run/imgtool-turn,sharing=shared \
    --mount=type=bind,source=locks/bucket-small-3,target=/locks \
    online /opt/imgtool/python /tools/install_wheels.py --machine=aarch64 /opt/venv=/locks/pylock.default.toml # imgtool-step

FROM packages AS compilers
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    /tools/apt-install ccache git make openssh-client patch # imgtool-step
# A base image's constraints are for its own packages, and would contradict the lock.
ENV PATH="/tools:$PATH" UV_CONSTRAINT="" UV_BUILD_CONSTRAINT="" UV_OVERRIDE="" UV_EXCLUDE="" PIP_CONSTRAINT=""
COPY tools/online tools/fetch-git tools/build_wheel.py tools/link_cuda.py /tools/

FROM packages AS builder-0b920046-venv
RUN uv venv --no-clear --quiet --no-cache --no-config --python "$(readlink /opt/imgtool/python)" /opt/venv \
    && mkdir /imgtool-layer \
    && cp -a --parents /opt/venv /imgtool-layer/ # imgtool-step

FROM packages AS builder-0b920046-wheels
COPY --link --from=wheel-torch-2.15.0 /torch==2.15.0/../imgtool-layer/ /

# Only what a compile needs, so that a change to any other package leaves it cached.
FROM builder-0b920046-wheels AS builder-0b920046
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    /tools/apt-install ccache git make openssh-client patch # imgtool-step
# A base image's constraints are for its own packages, and would contradict the lock.
ENV PATH="/tools:$PATH" UV_CONSTRAINT="" UV_BUILD_CONSTRAINT="" UV_OVERRIDE="" UV_EXCLUDE="" PIP_CONSTRAINT=""
COPY tools/online tools/fetch-git tools/build_wheel.py tools/link_cuda.py /tools/
COPY --from=builder-0b920046-venv /imgtool-layer/ /
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=locks/builder-0b920046,target=/locks \
    online uv pip install --no-cache --no-config --no-progress --preview-features=pylock \
        --python /opt/venv -r /locks/pylock.default.toml # imgtool-step
RUN /opt/imgtool/python /tools/link_cuda.py --toolkit=/opt/venv/lib/python3.13/site-packages/nvidia/cu13 \
        /opt/venv/lib/python3.13/site-packages # imgtool-step

FROM tools AS source-transformer-engine-torch
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    online fetch /tmp/source https://files.example/te.tar.gz \
        0000000000000000000000000000000000000000000000000000000000000000 \
    && unpack /tmp/source /src # imgtool-step

FROM builder-0b920046 AS compile-transformer-engine-torch
COPY --from=source-transformer-engine-torch /src/ /src/
RUN --mount=type=bind,source=tools/te-single-file,target=/tools/te-single-file cd /src && /tools/te-single-file # imgtool-step
ENV NVTE_PYTORCH_FORCE_BUILD="TRUE" \
    NVTE_BUILD_USE_NVIDIA_WHEELS="1" \
    NVTE_NO_LOCAL_VERSION="1" \
    NVTE_FRAMEWORK="pytorch"
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-ccache,target=/var/cache/ccache \
    --mount=type=cache,id=imgtool-uv,target=/root/.cache/uv \
    online /opt/venv/bin/python /tools/build_wheel.py /src --requires=ninja # imgtool-step

FROM tools AS built-transformer-engine-torch
RUN --mount=type=bind,from=compile-transformer-engine-torch,source=/wheel,target=/wheel \
    /opt/imgtool/python /tools/install_wheels.py --built /wheel --machine=aarch64 '--origin={}' /opt/venv # imgtool-step

FROM packages AS venvs
RUN uv venv --no-clear --quiet --no-cache --no-config --python "$(readlink /opt/imgtool/python)" /opt/venv \
    && mkdir /imgtool-layer \
    && cp -a --parents /opt/venv /imgtool-layer/ # imgtool-step

# What changes least comes first, since every layer above a changed one is unpacked again.
# Each path goes by way of the layer's packages, so that `docker history` names them.
FROM packages AS wheels
COPY --link --from=wheel-torch-2.15.0 /torch==2.15.0/../imgtool-layer/ /
COPY --link --from=wheel-triton-3.9.0 /triton==3.9.0/../imgtool-layer/ /
COPY --link --from=bucket-cuda-0 /nvidia-cuda-crt==13.2.86,nvidia-cuda-nvcc==13.2.86,nvidia-nvvm==13.2.86/../imgtool-layer/ /
COPY --link --from=bucket-cuda-1 /nvidia-cuda-cccl==13.2.86,nvidia-cuda-runtime==13.2.86/../imgtool-layer/ /

FROM wheels AS patched
COPY --from=venvs /imgtool-layer/ /
COPY --link --from=built-transformer-engine-torch /transformer-engine-torch==2.21.0/../imgtool-layer/ /
COPY root/ /
RUN --mount=type=bind,source=tools/link_cuda.py,target=/tools/link_cuda.py \
    /opt/imgtool/python /tools/link_cuda.py --toolkit=/opt/venv/lib/python3.13/site-packages/nvidia/cu13 \
        /opt/venv/lib/python3.13/site-packages # imgtool-step

ENV PATH="/opt/venv/bin:/usr/local/cuda/bin:$PATH"
ENV TORCH_CUDA_ARCH_LIST="9.0 10.0 10.3" \
    NVTE_CUDA_ARCHS="90;100" \
    FLASH_ATTN_CUDA_ARCHS="90;100" \
    FLASHINFER_CUDA_ARCH_LIST="9.0a 10.0a 10.3a" \
    CUDAARCHS="90-real;100-real;103-real" \
    TRITON_PTXAS_PATH="/usr/local/cuda/bin/ptxas" \
    TRITON_PTXAS_BLACKWELL_PATH="/opt/venv/lib/python3.13/site-packages/triton/backends/nvidia/bin/ptxas-blackwell" \
    NVIDIA_VISIBLE_DEVICES="all" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    CUDA_HOME="/usr/local/cuda" \
    VIRTUAL_ENV="/opt/venv"
# GKE mounts the driver here, and runs no ldconfig.
ENV PATH="$PATH:/usr/local/nvidia/bin" LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"

# Measures each Triton, and links in a better assembler where there is one.
RUN /opt/imgtool/python -m compileall -q /opt/imgtool/lib \
    && imgprobe patch --arch=9.0,10.0,10.3 --ptxas-mode=auto --all --venv=/opt/venv --record # imgtool-step

# No step above reads these, so a change to one runs none of them again.
FROM patched AS late-wheels
COPY --link --from=bucket-small-1 /sympy==1/../imgtool-layer/ /
COPY --link --from=bucket-small-3 /six==1/../imgtool-layer/ /

FROM late-wheels AS image
COPY --link declarations/ /

LABEL org.opencontainers.image.title="demo" \
      org.opencontainers.image.description="GPU training image for sm_90, sm_100, sm_103" \
      org.opencontainers.image.base.name="debian:13-slim" \
      imgtool.schema="1" \
      imgtool.arch="9.0,10.0,10.3" \
      imgtool.lock-sha256="ffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff"
ENTRYPOINT []
CMD ["bash"]
