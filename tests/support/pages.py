"""Assertions on the HTML pages that commands write."""

import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

# HTML, LaTeX and Markdown syntax, which every output must show as literal text.
MARKUP_TEXT = '<script>document.title="x"</script> & <img src=x onerror=alert(1)> $\\frac$ | *b*'


class _ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def _dump_browser_dom(browser, path):
    options = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--user-data-dir=browser",
    ]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    command = [browser, *options, "--dump-dom", path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def assert_self_contained_with_text(path, text):
    """Assert that the page shows `text`, has no script, and refers only to inline images.

    This checks the file and, if Chromium is installed, the DOM that Chromium builds from it.
    """
    path = Path(path).absolute()
    documents = [path.read_text()]
    if browser := shutil.which("chromium"):
        documents.append(_dump_browser_dom(browser, path))
    for html in documents:
        page = _ParsedPage(html)
        assert text in page.text
        assert "script" not in page.tags
        assert page.urls
        assert all(url.startswith("data:image/") for url in page.urls)
