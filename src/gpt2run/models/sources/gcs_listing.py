"""Lists a folder of models in Cloud Storage."""

from concurrent.futures import ThreadPoolExecutor

from gpt2run.errors import UserError
from gpt2run.models.sources.bucket import STREAMS, Bucket, as_folder, is_visible


def list_entries(url: str) -> tuple[dict[str, list[str] | None], list[str]]:
    """The paths below each folder, or None where they cannot be listed; and the loose files."""
    bucket, name = Bucket.at(url)
    top = as_folder(name)
    objects, prefixes = bucket.listing(top, "/")
    folders = sorted(filter(is_visible, (each.removeprefix(top)[:-1] for each in prefixes)))

    def paths(folder: str) -> list[str] | None:
        prefix = f"{top}{folder}/"
        try:
            below = [each.name.removeprefix(prefix) for each in bucket.listing(prefix)[0]]
        except UserError:
            return None
        return list(filter(is_visible, below))

    with ThreadPoolExecutor(STREAMS) as pool:
        contents = dict(zip(folders, pool.map(paths, folders), strict=True))
    return contents, sorted(filter(is_visible, (each.file for each in objects)))
