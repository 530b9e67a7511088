"""Requests to the Hugging Face Hub, against a local server."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from pr2l.encoders.loading import hub

# huggingface_hub reads its environment variables on import, so this needs a new process. `run_path` skips
# the imports of `pr2l.encoders`, which take several seconds.
DOWNLOAD_SCRIPT = f"""
import runpy
runpy.run_path({hub.__file__!r})["download_hub_file"]("nobody/nothing", "config.json", None)
"""


class EmptyHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        self.send_error(404)


def test_hub_request_is_sent_with_etag_timeout_of_years(tmp_path):
    with HTTPServer(("127.0.0.1", 0), EmptyHubHandler) as server:
        server.requested_paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
            "HF_HUB_OFFLINE": "0",
        }
        process = subprocess.run(
            [sys.executable, "-c", DOWNLOAD_SCRIPT],
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        server.shutdown()
    assert "InputError: cannot find the model 'nobody/nothing'" in process.stderr
    assert "/nobody/nothing/resolve/main/config.json" in server.requested_paths
