"""The files beside a model that say what it may write. They travel in its bundle."""

TEMPLATE_FILE, BANNED_FILE, CORPUS_FILE = "template.toml", "banned.txt", "corpus.bin"
