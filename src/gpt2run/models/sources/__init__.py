"""Where a model comes from: a disk, an archive, Cloud Storage or the hub."""
