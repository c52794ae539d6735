import subprocess
import sys
from pathlib import Path

import pytest

# Restricted and small, so that generated requests can import nothing and start little.
CONFIG = {
    "restrict": True,
    "resources": {"max_instances": 3},
    "envs": {"counter": {"id": "probes:Counter-v0"}},
}
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
HOOKS = """
import os
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    # Made-up names would never get past the lookup, so half of them become real ones.
    body, path = case.body if isinstance(case.body, dict) else {}, case.path_parameters or {}
    if isinstance(body.get("env"), str) and len(body["env"]) % 2:
        body["env"] = "counter"
    if case.method == "GET" and len(str(path.get("id", ""))) % 2:
        path["id"] = os.environ["INSTANCE"]
    if body.get("wait"):  # It may rightly wait for room, for up to a year.
        body["count"] = 4
"""


@pytest.mark.proof
def test_generated_requests_get_no_500_and_only_answers_that_the_spec_describes(daemon, tmp_path):
    (instance,) = daemon.admin.spawn("counter")
    (tmp_path / "hooks.py").write_text(HOOKS)
    result = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{daemon.address}/openapi.json"),
            *("--phases", "coverage,fuzzing"),
            *("--header", f"Authorization: Bearer {daemon.token}", "--checks", CHECKS),
            *("--max-examples", "10", "--seed", "1", "--no-color", "--request-timeout", "60"),
        ],
        cwd=tmp_path,
        env={"SCHEMATHESIS_HOOKS": "hooks.py", "NO_PROXY": "*", "INSTANCE": instance["id"]},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    operations = sum(map(len, daemon.http("GET", "/openapi.json").json()["paths"].values()))
    assert f"Tested: {operations}" in result.stdout, result.stdout
