"""A forked subprocess must behave like a new interpreter, because the tests of real commands rely on it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fork_server import SWITCH_VARIABLE

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or Path("/dev/nvidiactl").exists() or os.environ.get(SWITCH_VARIABLE) == "0",
    reason="commands are not forked here",
)

REPORT_SCRIPT = """
import json, os, sys
import psutil
report = {
    "is_forked": "torch" in sys.modules,
    "arguments": sys.argv,
    "command_line": psutil.Process().cmdline()[1:],
    "variable": [os.environ["NOTE"], psutil.Process().environ()["NOTE"]],
    "directory": os.getcwd(),
    "import_path": sys.path,
    "parent_pid": os.getppid(),
    "is_session_leader": os.getsid(0) == os.getpid(),
    "stdin": sys.stdin.read(),
}
print(json.dumps(report))
print("message", file=sys.stderr)
sys.exit(3)
"""


def run_report_script(variables=None, **options):
    Path("report.py").write_text(REPORT_SCRIPT)
    process = subprocess.run(
        [sys.executable, "report.py", "two words"],
        env=os.environ | {"NOTE": "a=b"} | (variables or {}),
        input="text",
        capture_output=True,
        text=True,
        start_new_session=True,
        **options,
    )
    assert (process.returncode, process.stderr) == (3, "message\n")
    return json.loads(process.stdout)


def test_forked_process_equals_new_interpreter():
    expected = run_report_script({SWITCH_VARIABLE: "0"})
    assert not expected["is_forked"]
    assert run_report_script() == expected | {"is_forked": True}


@pytest.mark.parametrize("options", [{"variables": {"PYTHONHASHSEED": "7"}}, {"preexec_fn": os.getpid}])
def test_option_that_a_fork_cannot_apply_starts_new_interpreter(options):
    assert not run_report_script(**options)["is_forked"]


def test_forked_process_forks_its_own_children_and_gets_their_signals():
    Path("child.py").write_text("import os, sys\nassert 'torch' in sys.modules\nos.kill(os.getpid(), 9)")
    Path("parent.py").write_text(
        "import subprocess, sys\nprint(subprocess.call([sys.executable, 'child.py']))"
    )
    assert int(subprocess.check_output([sys.executable, "parent.py"])) == -signal.SIGKILL
