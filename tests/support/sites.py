"""A site on a model under a pattern, with the files that its template names."""

import re
from html.parser import HTMLParser

LINK_KEY = "the-link-key-of-the-tests"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
POTIONS = """
prompt = "hidden {colour} {owner}:"
reply = ""
pattern = '(?P<name>[a-z]{8});(?P<price>[0-9]{2});(?P<side_effect>[a-z]{40})'
banned = ["hemlock"]
length = 80
[fields.colour]
default = "Red"
allowed = ["Red", "Blue"]
[fields.owner]
label = "Made for"
refused = ["nobody"]
[page]
title = "The <b>Potion</b> Shop"
description = "Brewed <i>while</i> you wait."
button = "Brew"
"""
CURATED = """
items = "best.csv"
image = "cover.png"
accent = "#fc0"
about = 'Thanks to "<u>all</u>" who helped.'
"""


def write_site(folder, page="", items=0):
    """The template's path. With `items`, it has a gallery of that many, and one that is banned."""
    folder.mkdir(exist_ok=True)
    rows = [f"{('Red', 'Blue')[n % 2]},,Potion {n},{n},It fizzes." for n in range(items)]
    rows = ["colour,owner,name,price,side_effect", *rows, "Red,,Hemlock Tea,1,None."]
    (folder / "best.csv").write_text("\n".join(rows))
    (folder / "cover.png").write_bytes(PNG)
    (folder / "template.toml").write_text(POTIONS + (CURATED if items else "") + page)
    return folder / "template.toml"


class Html(HTMLParser):
    """A page as a program that runs no script reads it."""

    def __init__(self, reply):
        super().__init__()
        assert reply.headers["Content-Type"].startswith("text/html")
        self.meta, self.tags, self.links, self._texts = {}, [], [], []
        self.feed(reply.text)
        self.text = re.sub(r"\s+", " ", " ".join(self._texts))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        given = dict(attributes)
        if tag == "meta":
            self.meta[given.get("property") or given.get("name")] = given.get("content")
        if tag == "a":
            self.links.append(given.get("href"))

    def handle_data(self, data):
        self._texts.append(data)
