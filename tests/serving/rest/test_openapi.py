import subprocess
import sys
from pathlib import Path

import pytest

# Restricted and small, so that generated requests can import nothing and start little.
CONFIG = {
    "restrict": True,
    "resources": {"max_instances": 3},
    "envs": {"HalfCheetah-v5": {"id": "probes:Counter-v0"}},  # The name that the spec gives as its example.
}
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
# A request may rightly wait for room, for up to a year.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and case.body.get("wait"):
        case.body["count"] = 4
"""


@pytest.mark.slow
def test_generated_requests_get_no_500_and_only_answers_that_the_spec_describes(daemon, tmp_path):
    daemon.admin.spawn("HalfCheetah-v5")
    (tmp_path / "hooks.py").write_text(HOOKS)
    result = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{daemon.address}/openapi.json"),
            *("--header", f"Authorization: Bearer {daemon.token}", "--checks", CHECKS),
            *("--max-examples", "25", "--seed", "1", "--no-color", "--request-timeout", "60"),
        ],
        cwd=tmp_path,
        env={"SCHEMATHESIS_HOOKS": "hooks.py", "NO_PROXY": "*"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    operations = sum(map(len, daemon.http("GET", "/openapi.json").json()["paths"].values()))
    assert f"Tested: {operations}" in result.stdout, result.stdout
