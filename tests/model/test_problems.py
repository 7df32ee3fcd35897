"""A refusal reads the same from any framework."""

import json

import flask
import pytest
from aiohttp.test_utils import TestClient, TestServer
from fastapi import Response

from reservoir import AsyncReservoir, LeaseLost, Limits, ReservoirError, StorageFailed
from reservoir.http import create_app


def refusal_of(call, *arguments, **keywords):
    with pytest.raises(ReservoirError) as caught:
        call(*arguments, **keywords)
    return caught.value


@pytest.mark.parametrize("limits", [Limits(max_pending_rows=1), Limits(max_pending_bytes=3)])
async def test_the_response_is_what_our_own_server_answers(path, limits):
    buffer = await AsyncReservoir.open(path, limits=limits)
    await buffer.append(b"12")
    async with TestClient(TestServer(create_app(buffer))) as client:
        reply = await client.post("/v1/events", data=b"12")
        with pytest.raises(ReservoirError) as caught:
            await buffer.append(b"12")
        body, status, headers = caught.value.response()
        assert (body, status) == (await reply.read(), reply.status)
    await buffer.close()
    assert headers == {name: reply.headers[name] for name in headers}
    assert (status, headers["Retry-After"]) == (503, "1")


def test_flask_takes_the_response_as_it_is(opened):
    buffer = opened(max_pending_rows=1, max_event_bytes=9)
    buffer.append(b"1")
    app = flask.Flask(__name__)
    app.post("/")(lambda: str(buffer.append(flask.request.data).seq))
    app.register_error_handler(ReservoirError, lambda error: error.response())

    full, large = (app.test_client().post("/", data=data) for data in (b"1", b"1" * 10))
    assert (full.status_code, full.json["reason"]) == (503, "pending_rows")
    assert full.headers.getlist("Content-Type") == ["application/problem+json"]
    assert full.headers["Retry-After"] == "1"
    assert (large.status_code, "Retry-After" in large.headers) == (413, False)


def test_starlette_takes_the_response_as_its_arguments():
    reply = Response(*StorageFailed("outcome_unknown", "the sync failed").response())
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    assert reply.headers.getlist("Content-Type") == ["application/problem+json"]
    assert json.loads(reply.body)["accepted"] is None


def test_a_response_has_the_errors_own_members_and_the_callers():
    problem = json.loads(LeaseLost([2, 1]).response(request_id="r").body)
    assert (problem["seqs"], problem["request_id"]) == ([1, 2], "r")


def test_a_refused_append_names_neither_the_file_nor_what_was_sent(opened, path):
    buffer = opened(max_pending_rows=1, max_event_bytes=20)
    buffer.append(b"1", key="private")
    errors = [
        refusal_of(buffer.append, b"private"),
        refusal_of(buffer.append, b"private" * 9),
        refusal_of(buffer.append, b"2", key="private"),
        refusal_of(buffer.append, ["private", object()]),
    ]
    buffer.close()
    errors.append(refusal_of(buffer.append, b"private"))
    assert len({error.reason for error in errors}) == 5
    for error in errors:
        text = error.response().body.decode()
        assert not any(word in text for word in ("private", path.name, path.parent.name))
