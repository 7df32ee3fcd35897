"""A real nginx on loopback, in front of a server under test."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support import free_port, program
from tests.support.server import Endpoint, wait_for

_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {{
        listen 127.0.0.1:{port};
        {location}
    }}
}}
"""


def nginx(url, folder, directives=""):
    """Passes every path to `url`."""
    return nginx_with(f"location / {{ proxy_pass {url}; {directives} }}", folder)


@contextmanager
def nginx_with(location, folder):
    """Yields an endpoint to send requests to."""
    port = free_port()
    config = folder / "nginx.conf"
    config.write_text(_CONFIG.format(port=port, location=location))
    with subprocess.Popen(
        [program("nginx"), "-p", folder, "-c", config, "-e", "stderr"]
    ) as process:

        def listening():
            assert process.poll() is None, "nginx has ended"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_for(listening, "nginx to listen")
            yield Endpoint(port)
        finally:
            process.kill()
