"""Run the given notebooks in a temporary directory, and save their outputs in place."""

import os
import sys
import tempfile

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

os.environ["PYTHONWARNINGS"] = "ignore:`torch.jit.script` is deprecated"  # fastai calls it on import


def is_progress_bar(output):
    "Whether `output` is the HTML of a completed progress bar that contains no table."
    html = output.get("data", {}).get("text/html")
    return html is not None and "<table" not in html


for path in sys.argv[1:]:
    print(path, flush=True)
    nb = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as directory:
        ipc_config = Config({"KernelManager": {"transport": "ipc", "ip": f"{directory}/kernel"}})
        NotebookClient(nb, config=ipc_config, record_timing=False, coalesce_streams=True).execute(cwd=directory)
    nb.metadata.pop("language_info", None)
    for cell in nb.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not is_progress_bar(output)]
            if warnings := [output.text for output in cell.outputs if output.get("name") == "stderr"]:
                sys.exit(f"{path} was not saved, because a cell wrote to stderr:\n{''.join(warnings)}")
    nbformat.write(nb, path)
