"""Reads the HTML pages that qlc writes."""

import re
from html.parser import HTMLParser

TAGS = "html head meta title style body h1 h2 h3 p figure div span i pre table tr th td"
TAGS += " svg g rect circle path text"
ATTRIBUTES = "lang charset name content class viewbox role aria-label x y cx cy r width height d text-anchor"
HOSTILE_NAME = "<img src=x onerror='a'>&amp;%s\"<script>"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.text = source, [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + " "

    def boxes(self, *classes):
        """The left, top, right and bottom of each rectangle that has one of the classes."""
        found = [
            each for tag, each in self.elements if tag == "rect" and {*each["class"].split()} & {*classes}
        ]
        sides = [[float(each[key]) for key in ("x", "y", "width", "height")] for each in found]
        return [(x, y, x + width, y + height) for x, y, width, height in sides]

    def assert_inert(self):
        """It runs nothing and loads nothing."""
        assert {tag for tag, _ in self.elements} <= {*TAGS.split()}
        assert {key for _, attributes in self.elements for key in attributes} <= {*ATTRIBUTES.split()}
        assert not re.search(r"url\(|@import|https?:", self.source)
