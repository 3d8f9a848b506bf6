"""Lets MkDocs build pages whose links are written for a checkout, where they may leave docs/."""

import os
import pathlib
import re

from mkdocs.structure.files import File, InclusionLevel

ROOT = pathlib.Path(__file__).parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)\s#]+")


def _address(path: pathlib.Path) -> str:
    """Returns where a file of the checkout is among the site's sources."""
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix()}" + ".md" * (path.suffix != ".ipynb")


def _listing(path: pathlib.Path) -> str:
    """Returns a page that shows a file, or each file of a folder."""
    if path.suffix == ".ipynb":
        return path.read_text()
    return "".join(
        f"# `{file.relative_to(ROOT)}`\n\n````{file.suffix[1:]}\n{file.read_text()}````\n\n"
        for file in (sorted(path.iterdir()) if path.is_dir() else [path])
        if file.is_file()
    )


def on_files(files, config):
    """Adds the README as the first page, and a page for each source file that a link names."""
    files.append(File.generated(config, "index.md", content=(ROOT / "README.md").read_text()))
    pages = [ROOT / "README.md", *DOCS.rglob("*.md")]
    targets = {(x.parent / link).resolve() for x in pages for link in LINK.findall(x.read_text())}
    for path in sorted(targets):
        if path.exists() and _address(path).startswith("source/"):
            text, unlisted = _listing(path), InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _address(path), content=text, inclusion=unlisted))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("source/"):
        return markdown
    folder = pathlib.Path(page.file.src_uri).parent
    origin = ROOT if page.file.src_uri == "index.md" else DOCS / folder

    def relink(link: re.Match) -> str:
        target = (origin / link[0]).resolve()
        return os.path.relpath(_address(target), folder) if target.exists() else link[0]

    return LINK.sub(relink, markdown)
