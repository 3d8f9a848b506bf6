"""Files on a disk or in a bucket: paths, listings, commits, manifests and the lease."""

from recjax.storage.background import BackgroundFile
from recjax.storage.folders import check_free, commit_folder
from recjax.storage.lease import Lease
from recjax.storage.manifest import Format, digest, stated
from recjax.storage.paths import Path, commit_file, expand, is_bucket

__all__ = [
    "BackgroundFile",
    "Format",
    "Lease",
    "Path",
    "check_free",
    "commit_file",
    "commit_folder",
    "digest",
    "expand",
    "is_bucket",
    "stated",
]
