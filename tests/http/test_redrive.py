"""A redrive that moves only some says so."""

REDRIVE = "/v1/dead-letters/redrive"


async def with_room_for_two_of_three(serve):
    server = await serve(max_pending_rows=3)
    await server.batch(b"1\n2\n3")
    await server.buffer.dead_letter(await server.buffer.claim(3), error="no")
    await server.append()
    return server


async def test_the_reply_says_how_many_are_left_and_why(serve):
    server = await with_room_for_two_of_three(serve)
    reply = (await server.post(REDRIVE, {"all": True})).json
    assert (reply["count"], reply["left"], reply["reason"]) == (2, 1, "pending_rows")
    assert "limit of 3" in reply["detail"]
    await server.buffer.ack(await server.buffer.claim(3))
    assert (await server.post(REDRIVE, {"all": True})).json == {"count": 1}


async def test_the_reply_says_when_a_seq_named_no_dead_letter(serve):
    server = await with_room_for_two_of_three(serve)
    reply = (await server.post(REDRIVE, {"seqs": [1, 1, 4]})).json
    assert (reply["count"], reply["left"], reply["reason"]) == (1, 1, "not_found")


async def test_a_purge_says_so_too(serve):
    server = await with_room_for_two_of_three(serve)
    reply = (await server.post("/v1/dead-letters/purge", {"seqs": [1, 4, 5]})).json
    assert (reply["count"], reply["left"], reply["reason"]) == (1, 2, "not_found")
