# One layer that makes an image ready for 9.0,10.0,10.3, rendered by imgtool.
FROM team/train:v1
USER 0
ENV TORCH_CUDA_ARCH_LIST="9.0 10.0 10.3" \
    NVTE_CUDA_ARCHS="90;100" \
    FLASH_ATTN_CUDA_ARCHS="90;100" \
    FLASHINFER_CUDA_ARCH_LIST="9.0a 10.0a 10.3a" \
    CUDAARCHS="90-real;100-real;103-real" \
    NVIDIA_VISIBLE_DEVICES="all" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility"
RUN --network=none --mount=type=bind,source=.,target=/.imgtool \
    ["/bin/sh", "-c", "true"]
LABEL imgtool.schema="1" \
      imgtool.arch="9.0,10.0,10.3"
USER "me"
