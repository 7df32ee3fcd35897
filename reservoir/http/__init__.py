"""The reservoir over HTTP, as an aiohttp application to serve or to mount.

`create_app` (app.py) and `listen` (listening.py) serve a reservoir. `Gate`, `Route` and
`problem_reply` give another service the same tokens, bounded bodies and errors.

A request passes through these files, in order:

    acceptor.py     accepts the socket, within a cap on connections
    connection.py   feeds its bytes to aiohttp, and times out a client that stalls
    lane.py         takes a small append that has arrived whole past aiohttp's handlers, though not
                    past the rules below
    gate.py         has guard.py check the credentials, and body.py read the body within limits
    routes/         calls the reservoir. intake.py appends what ingest.py or doors.py has made of
                    the request. events.py and steer.py are for operators, and streams.py finds
                    the stream that is named
    replies.py      writes the result, as one of the types in schemas.py, or the error

settings.py has the options, and accounts.py those for a service with accounts. head.py says what
the rules may read of a request, json_bodies.py checks JSON, denials.py counts each 401 and 403, and
claim_tokens.py spells a claim's token for a URL. What is known of each sender, and of which headers
may be stored, is in `reservoir/senders/`.
"""

from reservoir.http.app import create_app
from reservoir.http.gate import Gate, Route
from reservoir.http.listening import listen
from reservoir.http.replies import problem_reply
from reservoir.http.settings import Access, HttpSettings
from reservoir.senders.door import Door

__all__ = [
    "Access",
    "Door",
    "Gate",
    "HttpSettings",
    "Route",
    "create_app",
    "listen",
    "problem_reply",
]
