"""The reservoir over HTTP, as an aiohttp application to serve or to mount.

`create_app` and `listen` serve a reservoir. `Gate`, `Route` and `problem_reply` give another
service the same tokens, bounded bodies, error shape and `listen`.
"""

from reservoir.http.app import create_app
from reservoir.http.gate import Gate, Route
from reservoir.http.listening import listen
from reservoir.http.replies import problem_reply
from reservoir.http.settings import Access, HttpSettings

__all__ = ["Access", "Gate", "HttpSettings", "Route", "create_app", "listen", "problem_reply"]
