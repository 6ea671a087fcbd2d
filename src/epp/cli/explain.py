"""`epp explain REQUEST_ID`: asks a running picker why a request went where it did."""

import argparse
import json
from urllib.parse import quote

from epp.admin.client import USUAL_PORT, ask
from epp.admin.text import explain, show
from epp.core.errors import SetupError
from epp.discovery.static import parse_port


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="epp explain",
        description="Says why a request went where it did. Run it in the picker's pod, or after "
        "`kubectl port-forward`. Each replica remembers its own latest requests.",
    )
    parser.add_argument("id", metavar="REQUEST_ID", help="the request's x-request-id")
    parser.add_argument(
        "--admin-port", default=str(USUAL_PORT), metavar="PORT", help="the picker's (%(default)s)"
    )
    parser.add_argument("--all", action="store_true", help="list every candidate of a large pool")
    parser.add_argument("--json", action="store_true", help="print /api/decisions/REQUEST_ID")
    args = parser.parse_args(argv)
    try:
        port = parse_port(args.admin_port)
    except ValueError as error:
        raise SetupError(f"--admin-port: {error}") from None
    if not (wanted := args.id.strip()):
        raise SetupError("REQUEST_ID is empty; the gateway's access log and the status page have the ids")
    # Dots are escaped, or the id `..` would be read as the parent directory.
    decision = ask(port, "decisions/" + quote(wanted, safe="", errors="replace").replace(".", "%2E"))
    if args.json:
        print(json.dumps(decision, indent=2))
    else:
        show(explain(decision, everyone=args.all))
    return 0
