# demo for 9.0,10.0,10.3 on linux/amd64, rendered by imgtool.
#
# Build it with `docker buildx build DIR`. Two secrets are optional:
#   --secret id=ca,src=FILE      a CA bundle, for a mirror signed by a private authority
#   --secret id=netrc,src=FILE   credentials for package indexes

# The compilers that Triton, torch and nvcc call at run time.
FROM registry.example/cuda:13.0 AS system
USER root
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    /tools/apt-install ca-certificates curl g++ unzip # imgtool-step

FROM system AS uv
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/online,target=/tools/online \
    --mount=type=bind,source=tools/fetch,target=/tools/fetch \
    /tools/online /tools/fetch /tmp/uv.whl https://files.example/uv-x86_64.whl \
        0000000000000000000000000000000000000000000000000000000000000000 \
    && unzip -qj /tmp/uv.whl '*/scripts/uv*' -d /uv # imgtool-step

FROM system AS python
COPY --from=uv /uv/ /usr/local/bin/
ENV UV_PYTHON_INSTALL_DIR=/opt/python
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/online,target=/tools/online \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    --mount=type=bind,source=tools/provide-python,target=/tools/provide-python \
    /tools/online /tools/provide-python 3.13 3.13 # imgtool-step

FROM python AS tools
ENV PATH="/tools:$PATH"
COPY tools/online tools/fetch tools/unpack tools/install_wheels.py /tools/

FROM python AS packages
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    /tools/apt-install libibverbs-dev # imgtool-step

FROM tools AS wheel-triton-3.5.1
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-turn-0,target=/run/imgtool-turn,sharing=shared \
    --mount=type=bind,source=locks/wheel-triton-3.5.1,target=/locks \
    online /opt/imgtool/python /tools/install_wheels.py /opt/venv=/locks/pylock.default.toml # imgtool-step

FROM tools AS wheel-triton-3.6.0
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=cache,id=imgtool-turn-0,target=/run/imgtool-turn,sharing=shared \
    --mount=type=bind,source=locks/wheel-triton-3.6.0,target=/locks \
    online /opt/imgtool/python /tools/install_wheels.py /opt/venvs/new=/locks/pylock.new.toml # imgtool-step

FROM packages AS compilers
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    /tools/apt-install ccache git make openssh-client patch # imgtool-step
# A base image's constraints are for its own packages, and would contradict the lock.
ENV PATH="/tools:$PATH" UV_CONSTRAINT="" UV_BUILD_CONSTRAINT="" UV_OVERRIDE="" UV_EXCLUDE="" PIP_CONSTRAINT=""
COPY tools/online tools/fetch-git tools/build_wheel.py tools/link_cuda.py /tools/

# Only what a compile needs, so that a change to any other package leaves it cached.
FROM compilers AS builder-61a225da
RUN uv venv --no-clear --quiet --no-cache --no-config --python "$(readlink /opt/imgtool/python)" /opt/venv # imgtool-step

# Only what a compile needs, so that a change to any other package leaves it cached.
FROM packages AS builder-54e8719c
RUN --mount=type=bind,source=tools/apt-install,target=/tools/apt-install \
    --mount=type=bind,source=tools/on-demand,target=/tools/on-demand \
    /tools/on-demand # imgtool-step
ENV PATH="$PATH:/opt/imgtool/on-demand"
# A base image's constraints are for its own packages, and would contradict the lock.
ENV PATH="/tools:$PATH" UV_CONSTRAINT="" UV_BUILD_CONSTRAINT="" UV_OVERRIDE="" UV_EXCLUDE="" PIP_CONSTRAINT=""
COPY tools/online tools/fetch-git tools/build_wheel.py tools/link_cuda.py /tools/
RUN uv venv --no-clear --quiet --no-cache --no-config --python "$(readlink /opt/imgtool/python)" /opt/venv # imgtool-step

FROM compilers AS source-deep-ep
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=secret,id=token \
    --mount=type=ssh \
    online fetch-git /src https://git.example/ep aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa # imgtool-step

FROM builder-61a225da AS compile-deep-ep
COPY --from=source-deep-ep /src/ /src/
ENV TORCH_CUDA_ARCH_LIST="9.0 10.0 10.3" \
    NVTE_CUDA_ARCHS="90;100" \
    FLASH_ATTN_CUDA_ARCHS="90;100" \
    FLASHINFER_CUDA_ARCH_LIST="9.0a 10.0a 10.3a" \
    CUDAARCHS="90-real;100-real;103-real" \
    SETUPTOOLS_SCM_PRETEND_VERSION_FOR_DEEP_EP="1" \
    X="1"
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=secret,id=token \
    --mount=type=ssh \
    --mount=type=cache,id=imgtool-ccache,target=/var/cache/ccache \
    --mount=type=cache,id=imgtool-uv,target=/root/.cache/uv \
    online /opt/venv/bin/python /tools/build_wheel.py /src --requires=ninja \
        '--requires=pybind11>=2' # imgtool-step

FROM tools AS built-deep-ep
RUN --mount=type=bind,from=compile-deep-ep,source=/wheel,target=/wheel \
    /opt/imgtool/python /tools/install_wheels.py --built /wheel '--origin={"direct_url.json": {"url": "https://git.example/ep", "vcs_info": {"vcs": "git", "commit_id": "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"}}}' \
        /opt/venv /opt/venvs/new # imgtool-step

FROM builder-54e8719c AS compile-demo
COPY sources/demo/ /
ENV SETUPTOOLS_SCM_PRETEND_VERSION_FOR_DEMO="1"
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=secret,id=token \
    --mount=type=ssh \
    --mount=type=cache,id=imgtool-ccache,target=/var/cache/ccache \
    --mount=type=cache,id=imgtool-uv,target=/root/.cache/uv \
    online /opt/venv/bin/python /tools/build_wheel.py /opt/project --editable # imgtool-step

FROM tools AS built-demo
RUN --mount=type=bind,from=compile-demo,source=/wheel,target=/wheel \
    /opt/imgtool/python /tools/install_wheels.py --built /wheel '--origin={"direct_url.json": {"url": "file:///opt/project", "dir_info": {"editable": true}}, "uv_cache.json": {"timestamp": null, "commit": null, "tags": null, "env": {"IMGTOOL_REBUILD": null}, "directories": {}}}' \
        /opt/venv /opt/venvs/new # imgtool-step

# An assembler for a Triton that would otherwise have none for a target. It enters the image only if one takes it.
FROM tools AS spare
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    online fetch /tmp/spare.whl https://files.example/spare.whl \
        0000000000000000000000000000000000000000000000000000000000000000 \
    && unzip -qj /tmp/spare.whl '*/bin/ptxas' -d /spare && chmod 755 /spare/ptxas # imgtool-step

FROM scratch AS editable
COPY --from=built-demo /imgtool-layer/ /imgtool-layer/

FROM packages AS venvs
RUN uv venv --no-clear --quiet --no-cache --no-config --python "$(readlink /opt/imgtool/python)" /opt/venv \
    && uv venv --no-clear --quiet --no-cache --no-config --python "$(readlink /opt/imgtool/python)" /opt/venvs/new \
    && mkdir /imgtool-layer \
    && cp -a --parents /opt/venv /opt/venvs/new /imgtool-layer/ # imgtool-step

# What changes least comes first, since every layer above a changed one is unpacked again.
# Each path goes by way of the layer's packages, so that `docker history` names them.
FROM packages AS wheels
COPY --link --from=wheel-triton-3.5.1 /triton==3.5.1/../imgtool-layer/ /
COPY --link --from=wheel-triton-3.6.0 /triton==3.6.0/../imgtool-layer/ /

FROM wheels AS patched
COPY --from=venvs /imgtool-layer/ /
COPY --link --from=built-deep-ep /deep-ep==1/../imgtool-layer/ /
COPY root/ /
RUN --mount=type=bind,source=tools/link_cuda.py,target=/tools/link_cuda.py \
    /opt/imgtool/python /tools/link_cuda.py /opt/venv/lib/python3.13/site-packages \
        /opt/venvs/new/lib/python3.13/site-packages # imgtool-step

ENV PATH="/opt/venv/bin:/usr/local/cuda/bin:/opt/imgtool/bin:$PATH"
ARG IMGTOOL_NEWLINE
ENV TORCH_CUDA_ARCH_LIST="9.0 10.0 10.3" \
    NVTE_CUDA_ARCHS="90;100" \
    FLASH_ATTN_CUDA_ARCHS="90;100" \
    FLASHINFER_CUDA_ARCH_LIST="9.0a 10.0a 10.3a" \
    CUDAARCHS="90-real;100-real;103-real" \
    TRITON_PTXAS_BLACKWELL_PATH="/opt/venvs/new/lib/python3.13/site-packages/triton/backends/nvidia/bin/ptxas-blackwell" \
    NVIDIA_VISIBLE_DEVICES="all" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    VIRTUAL_ENV="/opt/venv" \
    UV_PROJECT_ENVIRONMENT="/opt/venv" \
    UV_PYTHON="3.13" \
    UV_FROZEN="1" \
    UV_NO_CACHE="1" \
    TEXT="a \"b\" \$c \\ d${IMGTOOL_NEWLINE:?pass a line break in the build argument IMGTOOL_NEWLINE}e"
# GKE mounts the driver here, and runs no ldconfig.
ENV PATH="$PATH:/usr/local/nvidia/bin" LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"

RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc \
    --mount=type=secret,id=token \
    --mount=type=ssh \
    --mount=type=bind,source=tools/online,target=/tools/online --mount=type=bind,source=setup/1,target=/setup \
    /tools/online '/setup/set up.sh' # imgtool-step

# Measures each Triton, and links in a better assembler where there is one.
RUN --mount=type=bind,from=spare,source=/spare,target=/spare \
/opt/imgtool/python -m compileall -q /opt/imgtool/lib \
    && imgprobe patch --arch=9.0,10.0,10.3 --ptxas-mode=auto --all --venv=/opt/venv \
        --venv=/opt/venvs/new --spare=/spare/ptxas --record # imgtool-step

WORKDIR "/opt/project"

# No step above reads these, so a change to one runs none of them again.
FROM patched AS late-wheels

FROM late-wheels AS image
COPY --link declarations/ /
COPY --link --from=editable /demo==1/../imgtool-layer/ /
RUN --mount=type=bind,source=tools/give-to-user,target=/tools/give-to-user --mount=type=bind,source=project,target=/.imgtool-project \
    /tools/give-to-user 1000:1000 --copy=/.imgtool-project --venv=/opt/venv --venv=/opt/venvs/new /opt/project # imgtool-step

LABEL org.opencontainers.image.title="demo" \
      org.opencontainers.image.description="GPU training image for sm_90, sm_100, sm_103" \
      org.opencontainers.image.base.name="registry.example/cuda:13.0" \
      imgtool.schema="1" \
      imgtool.arch="9.0,10.0,10.3" \
      imgtool.lock-sha256="ffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff"
USER 1000:1000
ENTRYPOINT []
CMD ["bash"]
