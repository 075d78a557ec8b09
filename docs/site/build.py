"""Build the manual into `_docs/`. Pages are staged in the checkout's layout, so relative links work in both."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from fastcore.nbio import dict2nb, mk_cell, nb2dict, read_nb, write_nb
from nbdev.processors import FilterDefaults, add_links, add_show_docs, exec_show_docs
from reference import Reference

SOURCE_DIRECTORY = Path(__file__).resolve().parent
ROOT = SOURCE_DIRECTORY.parent.parent
STAGING_DIRECTORY = ROOT / "_proc"
OUTPUT_DIRECTORY = ROOT / "_docs"


class Processors(FilterDefaults):
    "nbdev's processors, excluding those that run code or link names such as `TabularPandas` to fastai's docs."

    def base_procs(self):
        return [p for p in super().base_procs() if p not in (add_links, add_show_docs, exec_show_docs)]


def stage_notebook(path):
    "Replace exported code by its reference. No example or tutorial is run."
    nb = read_nb(path)
    cells = []
    reference = Reference()
    for cell in nb.cells:
        if cell.cell_type == "code" and cell.source.startswith("#| export\n"):
            cells.append(mk_cell(reference.render_cell(cell.source), "markdown"))
        elif title := not cells and re.fullmatch(r"(# .+\n+> .+)\n+((?s:.+))", cell.source):
            cells += [mk_cell(part, "markdown") for part in title.groups()]  # nbdev drops what follows a title
        else:
            cells.append(cell)
    nb = dict2nb(nb2dict(nb) | {"cells": [nb2dict(cell) for cell in cells]})
    nb["path_"] = str(path)
    Processors()(nb)
    write_nb(nb, path)


def stage_page(source, destination):
    "Make the first heading the title. Redirect README links to the index, and directory links to their first page."

    def rewrite_link(match):
        first_notebook = min((source.parent / match[0]).glob("*.ipynb"), default=None)
        return (
            f"{match[0].rstrip('/')}/{first_notebook.name}"
            if first_notebook
            else match[0].replace("README.md", "index.md")
        )

    text = re.sub(r"\A# (.+)", lambda m: f'---\ntitle: "{m[1]}"\n---', source.read_text(encoding="utf-8"))
    destination.write_text(re.sub(r"(?<=\]\()[\w./-]+(?=[)#])", rewrite_link, text), encoding="utf-8")


def main():
    os.chdir(ROOT)
    for directory in (STAGING_DIRECTORY, OUTPUT_DIRECTORY):
        shutil.rmtree(directory, ignore_errors=True)
    for directory in ("docs", "nbs", "benchmarks", "examples"):  # Quarto publishes the files that a page links to
        shutil.copytree(
            directory,
            STAGING_DIRECTORY / directory,
            ignore=shutil.ignore_patterns(".*", "__pycache__", "site", "results"),
        )
    for file in (SOURCE_DIRECTORY / "_quarto.yml", SOURCE_DIRECTORY / "styles.css", ROOT / "LICENSE"):
        shutil.copy(file, STAGING_DIRECTORY)
    for page in [*Path().glob("*.md"), *Path("docs").glob("*.md")]:
        stage_page(page, STAGING_DIRECTORY / ("index.md" if page == Path("README.md") else page))
    for notebook in sorted(STAGING_DIRECTORY.rglob("*.ipynb")):
        stage_notebook(notebook)
    subprocess.run(["quarto", "render", STAGING_DIRECTORY], check=True)
    shutil.move(STAGING_DIRECTORY / "_site", OUTPUT_DIRECTORY)
    shutil.rmtree(STAGING_DIRECTORY)


if __name__ == "__main__":
    main()
