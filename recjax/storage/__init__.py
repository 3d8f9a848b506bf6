"""Files on a disk or in a bucket: paths, commits, manifests and the lease."""
