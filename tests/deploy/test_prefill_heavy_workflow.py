"""The workflow's scripts, run as GitHub runs them, and the separation of its jobs."""

import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from epp.tools.testbed.fetch import tool

GITHUB = Path(__file__).parents[2] / ".github"
SCRIPTS = GITHUB / "prefill-heavy"
WORKFLOW = GITHUB / "workflows" / "prefill-heavy.yaml"
HEAD, OLDER, MAIN = "ab" * 20, "cd" * 20, "ef" * 20
REPOSITORY = {"owner": {"login": "The-Owner"}, "default_branch": "main"}


class PullRequests(BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.path == "/repos/the-owner/epp/pulls/7" and self.headers["Authorization"] == "Bearer t"
        self.send_response(200 if known else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"head": {"sha": HEAD}}).encode())

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def api():
    with HTTPServer(("127.0.0.1", 0), PullRequests) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def authorise(api, tmp_path):
    """Returns the script's exit status and those of its outputs that are set."""

    def run(name, event, *, logins="listed\n", ref="refs/heads/main"):
        script = shutil.copy(SCRIPTS / "authorise.py", tmp_path)
        (tmp_path / "allowed-users.txt").write_bytes(logins.encode())
        (tmp_path / "event").write_text(json.dumps({"repository": REPOSITORY, **event}))
        outputs = tmp_path / "outputs"
        outputs.write_text("")
        environ = {
            "GITHUB_API_URL": api,
            "GITHUB_EVENT_NAME": name,
            "GITHUB_EVENT_PATH": tmp_path / "event",
            "GITHUB_OUTPUT": outputs,
            "GITHUB_REF": ref,
            "GITHUB_REPOSITORY": "the-owner/epp",
            "GITHUB_SHA": MAIN,
            "GITHUB_TOKEN": "t",
        }
        done = subprocess.run([sys.executable, "-S", script], env=environ, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        pairs = (line.split("=", 1) for line in outputs.read_text().splitlines())
        return done.returncode, {key: value for key, value in pairs if value}

    return run


def comment(body=f"/run-prefill-heavy {HEAD}", login="listed", association="NONE", number=7):
    return {
        "action": "created",
        "issue": {"number": number, "pull_request": {}},
        "comment": {"body": body, "user": {"login": login}, "author_association": association},
    }


def dispatch(commit="", login="listed"):
    return {"sender": {"login": login}, "inputs": {"commit": commit}}


@pytest.mark.parametrize(
    "event",
    [
        comment(),
        comment(login="LISTED"),
        comment(login="the-owner", association="OWNER"),
        comment(f"/run-prefill-heavy  {HEAD.upper()} \r\n\r\ncommit={OLDER}"),
    ],
)
def test_an_owner_or_a_listed_login_starts_the_named_commit(authorise, event):
    assert authorise("issue_comment", event) == (0, {"commit": HEAD, "pull_request": "7"})


@pytest.mark.parametrize(
    ("login", "association"),
    [("other", "MEMBER"), ("other", "COLLABORATOR"), ("list", "NONE"), ("listed2", "CONTRIBUTOR")],
)
def test_anyone_else_is_refused_and_gets_no_comment(authorise, login, association):
    status, outputs = authorise("issue_comment", comment(login=login, association=association))
    assert (status, list(outputs)) == (1, ["refusal"])


def test_the_list_may_have_a_bom_crlf_and_comments(authorise):
    logins = "\ufeff@First  # since May\r\n\r\n# retired\r\n"
    assert authorise("issue_comment", comment(login="first"), logins=logins)[0] == 0
    assert authorise("issue_comment", comment(login="retired"), logins=logins)[0] == 1


@pytest.mark.parametrize(
    ("rest", "advice"),
    [
        ("", "all 40 digits"),
        (HEAD[:7], "all 40 digits"),
        ("refs/heads/topic", "all 40 digits"),
        (f"{HEAD} $(date)", "all 40 digits"),
        (OLDER, "not this pull request's newest commit"),
    ],
)
def test_only_the_newest_commit_written_in_full_is_accepted(authorise, rest, advice):
    status, outputs = authorise("issue_comment", comment(f"/run-prefill-heavy {rest}"))
    assert (status, list(outputs)) == (1, ["pull_request", "refusal"])
    assert advice in outputs["refusal"]
    assert "date" not in outputs["refusal"]


@pytest.mark.parametrize(
    "event",
    [
        comment(f"> /run-prefill-heavy {HEAD}"),
        comment(f"Do not type\n/run-prefill-heavy {HEAD}"),
        comment(f"/run-prefill-heavy-later {HEAD}"),
        comment(None),
        comment() | {"action": "edited"},
        comment() | {"issue": {"number": 7}},
    ],
)
def test_other_comments_start_nothing(authorise, event):
    assert authorise("issue_comment", event) == (0, {})


def test_nothing_starts_when_the_pull_request_cannot_be_read(authorise):
    assert authorise("issue_comment", comment(number=8)) == (1, {})


def test_a_dispatch_runs_the_named_commit_or_the_default_branch(authorise):
    assert authorise("workflow_dispatch", dispatch(f" {OLDER} ")) == (0, {"commit": OLDER})
    assert authorise("workflow_dispatch", dispatch(login="the-owner")) == (0, {"commit": MAIN})


@pytest.mark.parametrize(
    ("name", "event", "ref"),
    [
        ("workflow_dispatch", dispatch(login="other"), "refs/heads/main"),
        ("workflow_dispatch", dispatch("topic"), "refs/heads/main"),
        ("workflow_dispatch", dispatch(), "refs/heads/topic"),
        ("pull_request", dispatch(), "refs/heads/main"),
    ],
)
def test_other_starts_are_refused(authorise, name, event, ref):
    status, outputs = authorise(name, event, ref=ref)
    assert (status, list(outputs)) == (1, ["refusal"])


def summarise(reports, asked, simulated="success", gpu=("success", "false")):
    needs = {
        "authorise": {"outputs": asked},
        "build": {"result": "success", "outputs": {}},
        "simulated": {"result": simulated, "outputs": {}},
        "gpu": {"result": gpu[0], "outputs": {"ran": gpu[1]}},
    }
    environ = {"GITHUB_SERVER_URL": "http://127.0.0.1", "GITHUB_REPOSITORY": "o/r", "GITHUB_RUN_ID": "5"}
    command = [sys.executable, "-S", SCRIPTS / "summarise.py", reports]
    return subprocess.check_output(command, env=environ | {"NEEDS": json.dumps(needs)}, text=True)


def write_results(directory, candidate, baseline):
    directory.mkdir()
    targets = {"baseline": {"overall": baseline}, "candidate": {"overall": candidate}}
    (directory / "results.json").write_text(json.dumps({"targets": targets}))


def test_the_comment_gives_each_outcome_and_both_sides(tmp_path):
    write_results(tmp_path / "simulated", {"ttft_mean": 0.25}, {"ttft_mean": 1.5})
    text = summarise(tmp_path, {"commit": HEAD})
    assert "Simulated servers: passed." in text
    assert "| Mean TTFT, ms | 250 | 1,500 |" in text
    assert "GPU cluster: not run, as no cluster is set up." in text
    assert "(http://127.0.0.1/o/r/actions/runs/5)" in text


def test_the_comment_takes_no_text_from_results(tmp_path):
    write_results(tmp_path / "simulated", {"ttft_mean": "some words"}, {})
    text = summarise(tmp_path, {"commit": HEAD}, "failure", ("cancelled", "true"))
    assert "some words" not in text
    assert "Simulated servers: **failed**." in text
    assert text.count("There are no results") == 2


def test_the_comment_explains_a_refusal(tmp_path):
    assert summarise(tmp_path, {"refusal": "Name it."}).endswith("not started. Name it.\n")


def test_actionlint_accepts_the_workflow():
    done = subprocess.run([tool("actionlint"), WORKFLOW], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_commit_under_test_meets_no_secret_and_no_write_token():
    workflow = yaml.safe_load(WORKFLOW.read_text())
    jobs = workflow["jobs"]

    def having(pattern):
        return {name for name, job in jobs.items() if re.search(pattern, json.dumps(job))}

    assert set(workflow[True]) == {"issue_comment", "workflow_dispatch"}  # YAML reads `on` as true.
    assert workflow["permissions"] == {}
    assert having(r'"ref": "\$\{\{ needs') == {"build"}
    assert having(r"docker (run|load)") == {"simulated"}
    assert having(r"secrets\.") == having('"environment"') == {"gpu"}
    assert having('"write"') == {"report"}
    assert having(r"comment\.body") == {"authorise"}
    for job in jobs.values():
        assert job["timeout-minutes"]
        assert "comment.body" not in json.dumps(job["steps"])
        for step in job["steps"]:
            assert "${{" not in step.get("run", "")
            if step.get("uses", "").startswith("actions/checkout"):
                assert step["with"]["persist-credentials"] is False
