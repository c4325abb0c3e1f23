"""The nginx configuration that lets sites reach only the status server, and what a node needs of the SuperLink."""

import os
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.deploy.server import status_server

# Not among them: registering a node, and the Control and Runtime APIs, which share the SuperLink's port.
FLEET_ROUTES = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)


def nginx_config(bundle: Path, scratch: Path, port: int, control_port: int, status_port: int) -> str:
    def quoted(path: Path) -> str:
        if any(char in str(path) for char in '"\\$\n'):
            raise UserError(f"nginx cannot take the path {path}. Choose one without quotes, backslashes or '$'.")
        return f'"{path}"'

    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "\n    ".join(f"{kind}_temp_path {quoted(scratch)};" for kind in kinds)
    # Each location names its own upstream path, so that no spelling of a request can change it.
    routes = "\n        ".join(
        f"location = /v1/fleet/{route} {{ proxy_pass https://superlink/v1/fleet/{route}; }}" for route in FLEET_ROUTES
    )
    ipv6 = f"listen [::]:{port} ssl;" if Path("/proc/net/if_inet6").exists() else ""
    # It stays one process, of whoever starts it. Root must be named, or nginx looks for a group that may not exist.
    return f"""daemon off;
master_process off;
{"user root;" if os.geteuid() == 0 else ""}
pid {quoted(scratch / "nginx.pid")};
error_log stderr warn;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    server_tokens off;
    {temporary}
    upstream superlink {{
        server 127.0.0.1:{control_port} max_fails=0;
        keepalive 16;
        keepalive_timeout 3s;  # less than the SuperLink's own
    }}
    server {{
        listen {port} ssl;
        {ipv6}
        ssl_protocols TLSv1.3;
        ssl_certificate {quoted(bundle / "server.crt")};
        ssl_certificate_key {quoted(bundle / "server.key")};
        client_max_body_size 64m;  # Flower sends arrays in pieces of 5 MiB.
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_request_buffering off;
        proxy_buffering off;
        proxy_read_timeout 300s;
        {routes}
        location = {status_server.ROUTE} {{
            client_max_body_size {status_server.LONGEST_HEARTBEAT};
            proxy_request_buffering on;
            proxy_pass http://127.0.0.1:{status_port}/;
        }}
        location / {{ return 403; }}
    }}
}}
"""
