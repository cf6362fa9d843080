"""The files beside a model that say what it may write and show. They travel in its bundle."""

TEMPLATE_FILE, CORPUS_FILE = "template.toml", "corpus.bin"
BANNED_FILE, ITEMS_FILE, IMAGE_FILE = "banned.txt", "page-items", "page-image"
# A template names these as its owner likes, under these keys.
NAMED_BY = {BANNED_FILE: ("banned",), ITEMS_FILE: ("page", "items"), IMAGE_FILE: ("page", "image")}
