"""The labels of a built image. They are a stored format: add to them, and never change one's meaning."""

SCHEMA = "imgtool.schema"
ARCH = "imgtool.arch"
LOCK = "imgtool.lock-sha256"
TITLE = "org.opencontainers.image.title"
DESCRIPTION = "org.opencontainers.image.description"
BASE_DIGEST = "org.opencontainers.image.base.digest"
BASE = "org.opencontainers.image.base.name"
REVISION = "org.opencontainers.image.revision"
DIRTY = "imgtool.uncommitted-changes"

SCHEMA_VERSION = "1"
