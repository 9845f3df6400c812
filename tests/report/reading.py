"""Reading a page with no browser."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.charts, self._parts, self._open = [], {}, None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self._open = tag if tag in ("h1", "style") else None
        if tag == "svg":
            self.charts.append(dict(attributes)["class"])

    def handle_data(self, data):
        self._parts.setdefault(self._open, []).append(data)

    @property
    def headlines(self):
        return [part for part in self._parts["h1"] if part.strip()]

    @property
    def text(self):
        return " ".join(" ".join(self._parts[None]).split())
