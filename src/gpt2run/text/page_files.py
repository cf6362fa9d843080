"""Checks the files that a template's [page] names."""

from gpt2run.text.filenames import IMAGE_FILE, ITEMS_FILE
from gpt2run.text.items.curated import read_rows
from gpt2run.text.template import Template

MOST_IMAGE_BYTES = 5 * 10**6  # Previews take no more.
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}


def require_usable_files(template: Template) -> None:
    """Raises `ValueError`."""
    page, files = template.site, template.page_files
    try:
        if page.items:
            read_rows(template, files[ITEMS_FILE])
    except UnicodeError as error:
        raise ValueError(f"{page.items}: expected text, found {error}") from None
    except ValueError as error:
        raise ValueError(f"{page.items}: {error}") from None
    if page.image and not image_type(files[IMAGE_FILE]):
        raise ValueError(f"{page.image}: expected a PNG, JPEG, GIF or WebP picture")
    if page.image and len(files[IMAGE_FILE]) > MOST_IMAGE_BYTES:
        raise ValueError(f"{page.image}: a picture may have at most {MOST_IMAGE_BYTES // 10**6} MB")


def image_type(data: bytes) -> str | None:
    if data[:4] + data[8:12] == b"RIFFWEBP":
        return "image/webp"
    return next((f"image/{k}" for start, k in _SIGNATURES.items() if data.startswith(start)), None)
