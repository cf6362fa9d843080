"""Writes the template and the hashes of the training text into a run."""

import logging
from pathlib import Path

import numpy as np

from gpt2run.text.filenames import CORPUS_FILE, TEMPLATE_FILE
from gpt2run.text.template_file import read_template
from gpt2run.training.corpus import Corpus

log = logging.getLogger(__name__)

OLD_TEMPLATE_FILE = "template.old"


def write_rules(run: Path, corpus: Corpus, template_text: str, resuming: bool) -> None:
    """A resumed run keeps its owner's edits, and the hashes of rows that it saw before."""
    path, hashes = run / TEMPLATE_FILE, run / CORPUS_FILE
    if not (resuming and path.exists()):
        if path.exists() and path.read_bytes() != template_text.encode():
            log.warning("moved the earlier template to %s", path.replace(run / OLD_TEMPLATE_FILE))
        path.write_bytes(template_text.encode())
        log.info("Wrote %s", path)
    index = np.frombuffer(corpus.index(read_template(path).max_copied_words), "<u8")
    if resuming and hashes.exists() and index[0] in (earlier := np.fromfile(hashes, "<u8"))[:1]:
        index = np.concatenate([index[:1], np.union1d(earlier[1:], index[1:])])
    index.tofile(draft := run / f".{CORPUS_FILE}")
    draft.replace(hashes)
