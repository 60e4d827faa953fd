import json
import re
import subprocess
import sys

from agent_reach import SyncClient
from tests.harness.programs import free_port
from tests.harness.server import COMMAND, clean_environment


def test_the_demo_answers_from_its_documents_and_ends_with_the_trace(tmp_path):
    environment = clean_environment(AGENT_REACH_DATABASE_URL="postgresql://127.0.0.1:1/not-for-demos")
    done = subprocess.run(
        [COMMAND, "demo", "--port", "0"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])
    assert re.search(r"Q4 █{30} 6.3", done.stdout)
    assert "q4-forecast is a draft" in done.stdout
    assert "office-guide" not in done.stdout
    tree = done.stdout.partition("\nTrace ")[2].splitlines()[1:]
    assert all(": succeeded" in line for line in tree)
    assert {"answer_question", "docs.search", "text_summary", "chart_render", "risk_check", "word_count"} <= {
        line.split("→ ")[1].split()[0] for line in tree
    }


def test_the_demo_can_stay_and_be_called_as_it_says(tmp_path):
    command = [COMMAND, "demo", "Where do bicycles belong?", "--stay", "--port", str(free_port())]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE, text=True) as demo:
        try:
            printed = "".join(iter(lambda: "" if (line := demo.stdout.readline()).startswith("Trace") else line, ""))
            url, key = re.search(r"URL=(\S+) AGENT_REACH_KEY=(\S+)", printed).groups()
            with SyncClient(url, key=key) as client:
                found = json.dumps(client.call("docs.search", {"query": "revenue"}).output)
        finally:
            demo.terminate()
    assert ("Bicycles belong in the yard." in printed, "Questions go to ***" in found) == (True, True)


def test_the_demo_says_what_it_leaves_out_where_there_is_no_sandbox():
    # As on a system with neither namespaces nor Landlock.
    code = "import sys; import agent_reach.cli.main as cli, agent_reach.demo.show; sys.platform = 'darwin'; cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "demo", "--port", "0"], env=clean_environment(), capture_output=True, text=True
    )
    assert (done.returncode, "Left out: the tool word_count" in done.stdout, "→ word_count" in done.stdout) == (
        0,
        True,
        False,
    ), done.stderr
