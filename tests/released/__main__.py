"""Prints the public surface of a checkout, to be saved as `tests/released/RELEASE/surface.txt`.

    python -m tests.released [CHECKOUT]

Another checkout needs its own `.venv`. The default is this one.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

from epp.tools.testbed.cluster import CRDS, ApiServer, load_yaml
from epp.tools.testbed.fetch import CHECKOUT
from tests.released.surface import read_surface


def quoted_words(checkout):
    """Every word that is a string in the source. Flags and variables that no help lists are among them."""
    sources = (path.read_text() for path in (checkout / "src").rglob("*.py"))
    return {word for source in sources for word in re.findall(r'"([A-Za-z][\w-]*)"', source)}


def main(argv):
    checkout = Path(argv[0]).resolve() if argv else CHECKOUT
    python = checkout / ".venv/bin/python" if argv else sys.executable
    with (
        # The programs' logs go to standard output when they stop.
        contextlib.redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as directory,
        ApiServer(Path(directory)) as cluster,
    ):
        cluster.install_crds(load_yaml(*CRDS))
        facts = read_surface(checkout, python, cluster, Path(directory), quoted_words(checkout))
    print(*sorted(facts), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
