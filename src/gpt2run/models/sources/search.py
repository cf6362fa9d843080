"""Picks the one model among a folder's files, on a disk or in a bucket alike."""

from collections.abc import Iterable
from posixpath import basename, dirname

from gpt2run.console.wording import printable
from gpt2run.errors import UserError
from gpt2run.models.filenames import is_archive, marks_a_model


def only_model(place: str, paths: Iterable[str]) -> str:
    """The one topmost folder with weights in it, or else the one archive, from relative paths.

    A trainer's output keeps its earlier steps in folders below the model, so those do not count.
    """
    paths, folders = sorted(paths), list[str]()
    for folder in sorted({dirname(path) for path in paths if marks_a_model(basename(path))}):
        if not any(not top or folder.startswith(f"{top}/") for top in folders):
            folders.append(folder)
    found = folders or [path for path in paths if is_archive(basename(path))]
    if len(found) > 1:
        listing = "".join(f"\n  {printable(path)}" for path in found[:20])
        raise UserError(f"{place} holds {len(found)} models; name one of them:{listing}")
    if not found:
        names = printable(", ".join(paths[:8])) or "nothing"
        raise UserError(
            f"{place}: expected a checkpoint (model-*.index and .data files, model.safetensors, "
            f"pytorch_model.bin or ckpt.pt), an adapter, an archive or a bundle, found {names}"
        )
    return found[0]
