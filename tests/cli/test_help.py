"""`--help` is quick because it leaves the slow imports alone."""

import subprocess
import sys

SLOW = "redis structlog torch transformers tokenizers fastapi grpc opentelemetry prometheus_client"


def test_no_command_imports_anything_slow_before_it_runs():
    code = "import sys, denoised.cli.app as app; app.build_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "denoised.cli.workers" in loaded
    assert set(loaded) & set(SLOW.split()) == set()
