"""The operator's commands on a site, and a receiver of webhooks on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.shell import InProcess


class Operator(InProcess):
    def __init__(self, url, prefix, folder):
        place = {
            "DENOISED_REDIS_URL": url,
            "DENOISED_KEY_PREFIX": prefix,
        }
        super().__init__(folder, **place, DENOISED_DATA_DIR=str(folder / "data"))

    @classmethod
    def of(cls, site, folder):
        return cls(site.redis_url, site.key_prefix, folder)

    def key(self, tenant):
        return self.output("keys", "create", tenant).strip()

    def webhook(self, url, tenant):
        return self.output("webhooks", "add", url, "--tenant", tenant).strip()

    def listed(self, what, tenant):
        return json.loads(self.output(what, "list", "--json", "--tenant", tenant))


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Receiver(ThreadingHTTPServer):
    """Records each post, and answers with `status`. While that is None, it never answers."""

    request_queue_size = 256

    def __init__(self, status=204, location=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/hook"
        self.status, self.location = status, location
        self.posts = []  # of (body, headers)
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def about(self, subject):
        return [post for post in self.posts if json.loads(post[0])["data"]["id"] == subject]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, body = self.server.status, self.rfile.read(int(self.headers["content-length"] or 0))
        self.server.posts.append((body, dict(self.headers)))
        if status is None:
            self.server.closing.wait()
            return
        self.send_response(status)
        if self.server.location:
            self.send_header("location", self.server.location)
        self.end_headers()

    do_GET = do_POST  # as after a 302

    def log_message(self, *_):
        pass
