"""Types the examples into a shell, as a reader would."""

import re
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.docs import plan, props
from tests.support.flavours import outside_program
from tests.support.shell import Shell
from tests.support.waiting import wait_for
from tests.support.workers import records_of

SERVICE = r"denoised (serve|worker|gateway)\b"  # they run until they are stopped

_SETTINGS = {
    "DENOISED_PORT": "0",
    "DENOISED_GRPC_PORT": "0",
    "DENOISED_DEVICE": "cpu",
    "DENOISED_THREADS": "1",
    "DENOISED_DEFAULTS": '{"seed": 1}',  # or a random model would now and then write nothing
    "DENOISED_DEFAULT_MAX_TOKENS": "32",
    "HF_HUB_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYTHONUTF8": "1",
    "no_proxy": "*",
}
# Without these flags, both programs exit with 0 on an error.
_PREAMBLE = """
curl() { command curl --silent --show-error --fail --dump-header - "$@"; }
redis-cli() {
    "$(type -P redis-cli || type -P valkey-cli)" -e -s "${DENOISED_REDIS_URL#unix://}" "$@"
}
"""


class Reader(ExitStack):
    """Has a folder of its own, and starts out with the server and the gateway of `beside`."""

    def __init__(self, beside=None):
        super().__init__()
        # Not pytest's tmp_path, which is too long for a socket.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="docs-")))
        props.furnish(self.folder)
        self.shell = Shell(self.folder, **_SETTINGS, DENOISED_DATA_DIR=str(self.folder / "data"))
        self.callback(self.shell.close)
        self.env = self.shell.env
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}"
        # A URL is always set, or a command would fall back on the machine's port 6379.
        self.env["DENOISED_REDIS_URL"] = beside.url if beside else f"unix://{self.folder}/none"
        self.addresses = dict(beside.addresses) if beside else {}
        self._services = []

    @property
    def url(self):
        return self.env["DENOISED_REDIS_URL"]

    def use_another_queue(self):
        self.env["DENOISED_QUEUE"] = f"{self.folder.name}-{len(self._services)}"
        return self.env["DENOISED_QUEUE"]

    def start(self, command):
        """Leave a service running. What follows goes to its server, queue or ports."""
        kind = re.match(SERVICE, command)[1]
        if kind == "worker":
            self.use_another_queue()  # since a queue has one model
        self.shell.program = ("bash", "-c")
        private = "env -u DENOISED_REDIS_URL" if kind == "serve" else ""
        self._services.append(service := self.shell.start(f"exec {private} {command}"))
        if kind != "worker":
            service.wait_until_it_says("gateway ready")
            (ready,) = wait_for(lambda: records_of(service.output, "gateway ready"))
            self.addresses[plan.HTTP] = f"127.0.0.1:{ready['port']}"
            self.addresses[plan.GRPC] = f"127.0.0.1:{ready['grpc_port']}"
        if kind != "gateway":
            service.wait_until_it_says("worker ready")
        if kind == "serve":
            self.env["DENOISED_REDIS_URL"] = re.search(r"Redis at (\S+)", service.output)[1]

    def stop(self):
        """Ctrl-C, in each service's terminal."""
        for service in reversed(self._services):
            service.process.send_signal(signal.SIGINT)
            assert service.wait() == 0

    def run_commands(self, commands):
        lines = []
        for command in commands:
            line = " ".join([command, *plan.look_up(plan.SMALLEST, command)])
            lines.append(f"{line} || [ $? = 1 ]" if re.search(plan.HAS_TARGET, line) else line)
            if command.startswith("grpcurl"):
                self.env["PATH"] += f":{Path(outside_program('grpcurl', 'grpcurl')).parent}"
        lines.append(f"env -0 > {(saved := self.folder / 'exported')}")
        done = self._run(("bash", "-e", "-o", "pipefail", "-c"), _PREAMBLE + "\n".join(lines))
        # What a block exports is there for the next, as in one terminal.
        self.env |= dict(pair.split("=", 1) for pair in saved.read_text().split("\0") if pair)
        assert "Traceback" not in done.stderr
        assert "x-ignored-params" not in done.stdout
        return done.stdout + done.stderr

    def run_program(self, code):
        done = self._run((sys.executable, "-c"), code)
        assert not re.search(r"Warning\b|Traceback", done.stderr)
        return done.stdout

    def _run(self, program, code):
        for documented in plan.ADDRESSES:
            if documented in code:
                code = code.replace(documented, self.addresses[documented])
        self.shell.program = program
        done = self.shell.run(code)
        assert done.returncode == 0, done.stdout + done.stderr
        return done
