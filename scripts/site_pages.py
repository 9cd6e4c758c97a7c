"""MkDocs hook that generates pages from the README, the changelog and the API docstrings."""

from pathlib import Path

from mkdocs.structure.files import File

import napari_cellclass as cc
from napari_cellclass import layers

ROOT = Path(__file__).parents[1]
LINK_REPLACEMENTS = {
    "](docs/": "](",
    "](CHANGELOG.md)": "](changelog.md)",
    "[licence](LICENSE)": "licence",
}


def on_files(files, config):
    pages = {
        "index.md": _read_with_site_links("README.md"),
        "changelog.md": _read_with_site_links("CHANGELOG.md"),
    }
    pages["api-python.md"] = _build_api_page(
        "Python functions", cc, "import napari_cellclass as cc"
    )
    pages["api-console.md"] = _build_api_page(
        "Console functions", layers, "from napari_cellclass import layers"
    )
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def _read_with_site_links(file_name: str) -> str:
    text = (ROOT / file_name).read_text("utf-8")
    for link, replacement in LINK_REPLACEMENTS.items():
        text = text.replace(link, replacement)
    return text


def _build_api_page(title: str, module, import_statement: str) -> str:
    entries = (f"::: {getattr(module, name).__module__}.{name}" for name in sorted(module.__all__))
    return "\n\n".join([f"# {title}", f"These come with `{import_statement}`.", *entries])
