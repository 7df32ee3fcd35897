"""A running server changes its tokens and doors. The command's tests have the rest of a reload."""

import pytest

from reservoir import InvalidRequest
from reservoir.http import Access, Door, HttpSettings, create_app, listening
from tests.http.client import Client
from tests.support.makers import GitHub

pytestmark = pytest.mark.usefixtures("both_ways")

OPERATOR = Access(operate_token="t")


@pytest.fixture
def start(stack, open_buffer):
    """Gives a client, and a function that reloads its server."""

    async def start(settings):
        app = create_app(buffer := await open_buffer(), settings)
        listener = await stack.enter_async_context(
            listening.serving(app, "127.0.0.1", 0, None, None)
        )
        client = await stack.enter_async_context(Client(listener.url, buffer))
        return client, lambda **named: listener.prepare(HttpSettings(**named), None, None)()

    return start


@pytest.mark.parametrize("doors", [{}, {"a": Door(sender="token", secrets=["another"])}])
@pytest.mark.parametrize(("secret", "status"), [("right", 200), ("forged", 401)])
async def test_a_body_on_its_way_is_judged_by_the_door_that_saw_its_head(
    start, doors, secret, status
):
    server, reload = await start(HttpSettings(doors={"a": GitHub("right").door()}))
    sent = GitHub(secret).event(1)
    headers = (f"{name}: {value}".encode() for name, value in sent.headers.items())
    upload = await server.begin(*headers, length=len(sent.body), path="/in/a")
    await server.catch_up()
    reload(doors=doors)
    await upload.send(sent.body)
    assert (await upload.reply()).status == status
    assert len(await server.at_door()) == (status == 200)


async def test_beyond_loopback_a_reload_needs_the_tokens_that_a_start_needs(start, monkeypatch):
    monkeypatch.setattr(listening, "_is_loopback", lambda _: False)
    server, reload = await start(HttpSettings(access=OPERATOR, doors={"a": GitHub().door()}))
    with pytest.raises(InvalidRequest, match="could ingest: set ingest_token"):
        reload(access=OPERATOR)
    assert (await server.post(*GitHub().event(1).to("a"))).status == 200


async def test_a_proxy_stays_shut_out_when_the_last_door_has_gone(start):
    server, reload = await start(HttpSettings(doors={"a": GitHub().door()}))
    reload()
    assert (await server.get("/v1/streams/a/events", {"Via": "a proxy"})).status == 403
    assert (await server.get("/v1/doors")).json == {"doors": {}}


async def test_either_of_two_secrets_admits_at_the_routes_for_events(start):
    server, reload = await start(HttpSettings(github_secret="old"))
    reload(github_secret=["old", "new"])
    events = [GitHub(secret).event(1) for secret in ("old", "new", "other")]
    assert [(await server.append(e.body, e.headers)).status for e in events] == [202, 202, 401]
