"""The coordinator's side of Flower: a SuperLink on loopback, behind a proxy that only sites' calls pass."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flwr.serverapp import Grid

from simeon.deployment import keys
from simeon.deployment.app import AUTHORITY, App
from simeon.deployment.processes import LOOPBACK, Child, started
from simeon.deployment.runtime import Control, Runtime
from simeon.errors import SettingError
from simeon.storage import write_text

# The path is rebuilt from one word, so that no spelling of it can reach the Control API behind.
_PROXY_CONFIG = """# Written anew at each start.
daemon off;
pid nginx.pid;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    upstream superlink {{ server {link}; keepalive 32; keepalive_timeout 2s; }}
    server {{
        listen {listen} ssl;
        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.3;
        client_max_body_size 64m;
        location ~ ^/v1/fleet/(?<call>[a-z-]+)$ {{
            proxy_pass https://superlink/v1/fleet/$call;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
        }}
        location / {{ return 403; }}
    }}
}}
"""


@dataclass(frozen=True)
class Link:
    """A running SuperLink, the proxy in front of it, and the connections to its two APIs."""

    control: Control
    runtime: Runtime
    superlink: Child
    proxy: Child

    @contextmanager
    def run(self, files: dict[str, bytes]) -> Iterator[Grid]:
        """Start a run of the app with these files, act as its ServerApp, and yield its grid."""
        self.control.start_run(files)
        token = self.superlink.wait_until(self.runtime.acquire_server_task)
        with self.runtime.grid(token) as grid:
            yield grid


@contextmanager
def open_link(app: App, folder: Path, listen: str) -> Iterator[Link]:
    """Run a SuperLink and its proxy for the length of the block. The proxy listens on `listen`.

    `folder` has the server's certificate and key, and gets the logs. The SuperLink keeps nothing on disk,
    so the roster alone says who may connect. Raises `SettingError` if `listen` is not an IP address.
    """
    public_address = _public_address(listen, app.enrolment.address)
    authority = app.files[AUTHORITY]
    security = (
        "--enable-supernode-auth",
        "--ssl-ca-certfile", app.folder / AUTHORITY,
        "--ssl-certfile", folder / "server.crt",
        "--ssl-keyfile", folder / "server.key",
    )  # fmt: skip
    with ExitStack() as stack:
        runtime = stack.enter_context(closing(Runtime(folder, authority)))
        superlink = stack.enter_context(
            started(folder / "logs/superlink.log", "flower-superlink", *security, *runtime.arguments)
        )
        superlink.wait_until(lambda: _is_listening(runtime.address))
        control = stack.enter_context(closing(Control(runtime.address, authority)))
        for key in app.enrolment.public_keys.values():
            control.register_node(keys.as_registered(key))
        proxy = stack.enter_context(_run_proxy(folder, runtime.address, public_address))
        yield Link(control, runtime, superlink, proxy)


@contextmanager
def _run_proxy(folder: Path, superlink_address: str, public_address: str) -> Iterator[Child]:
    write_text(folder / "nginx.conf", _PROXY_CONFIG.format(link=superlink_address, listen=public_address))
    pid_file = folder / "nginx.pid"
    pid_file.unlink(missing_ok=True)
    arguments = ["-p", f"{folder.absolute()}{os.sep}", "-c", "nginx.conf", "-e", "stderr"]
    with started(folder / "logs/nginx.log", "nginx", *arguments) as proxy:
        proxy.wait_until(pid_file.exists)  # nginx writes it once it has the port
        yield proxy


def _public_address(listen: str, roster_address: str) -> str:
    """Return the IP address `listen` with the port that the sites were told to connect to."""
    try:
        host = ipaddress.ip_address(listen)
    except ValueError:
        raise SettingError(f"listen must be an IP address, not {listen!r}") from None
    port = _port(roster_address)
    return f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}"


def _is_listening(address: str) -> bool:
    try:
        with socket.create_connection((LOOPBACK, int(_port(address))), timeout=1):
            return True
    except OSError:
        return False


def _port(address: str) -> str:
    return address.rpartition(":")[2]
