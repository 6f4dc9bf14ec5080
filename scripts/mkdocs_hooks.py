"""Give the built manual a page for each file outside docs/ that it links to.

Links are written as relative paths, so that they work in the repository. MkDocs sees only docs/,
so those that leave it are pointed at copies under repository/.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def site_path(path: str) -> str:
    """Where the site has the file at this path of the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path.removesuffix('.md')}.md"


def relink(path: str, text: str) -> tuple[str, list[str]]:
    """Return a page's text with the site's links, and the repository's paths that it links to."""
    targets = []

    def replace(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        targets.append(target)
        return posixpath.relpath(site_path(target), posixpath.dirname(site_path(path)) or ".")

    return LINK.sub(replace, text), targets


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    pending = [f"docs/{page.src_uri}" for page in files.documentation_pages()]
    seen = set(pending)
    while pending:
        path = pending.pop()
        text = (root / path).read_text(encoding="utf-8")
        if path.endswith(".md"):
            text, targets = relink(path, text)
            # A missing file gets no page, so MkDocs reports the link.
            outside = {t for t in targets if not t.startswith("docs/") and (root / t).is_file()}
            pending += outside - seen
            seen |= outside
        else:
            text = f"# `{path}`\n\n````\n{text}\n````\n"
        if page := files.get_file_from_path(site_path(path)):
            page.content_string = text
        else:
            files.append(File.generated(config, site_path(path), content=text))
    return files
