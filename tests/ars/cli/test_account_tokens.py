"""Tokens that are good for one account only, as an operator gives them."""

import pytest

from ars_adapter.cli.account_tokens import ACCOUNT_TOKENS
from reservoir import InvalidRequest
from reservoir.http.accounts import AccountAccess
from tests.ars.harness import BY
from tests.ars.serving import ArsServer


def test_an_account_may_have_several_tokens():
    text = "acme:one==\r\n\r\n other : two\nacme:three\n"
    assert ACCOUNT_TOKENS.parse(text) == {"acme": ["one==", "three"], "other": ["two"]}


@pytest.mark.parametrize(
    "text",
    ["hush", "acme=hush", "acme:", "acme:off", "hush!:acme", 'acme:"hush"', "acme:hush,other:x"],
)
def test_a_mistake_is_refused_without_repeating_it(text):
    with pytest.raises(ValueError, match="entry 2") as refused:
        ACCOUNT_TOKENS.parse(f"first:fine\n{text}")
    assert "hush" not in str(refused.value)


def test_a_token_that_would_open_more_than_one_account_is_refused():
    with pytest.raises(InvalidRequest, match="one account only"):
        AccountAccess(account_tokens={"acme": "same", "other": "same"})
    with pytest.raises(InvalidRequest, match="one account only"):
        AccountAccess(operate_token="same", account_tokens={"acme": "same"})


def test_sighup_reads_the_file_again_and_a_bad_one_changes_nothing(tmp_path, location):
    def statuses():
        tokens = [{"Authorization": f"Bearer {token}"} for token in ("hush-1", "hush-2")]
        return [
            server.call("ars_log_append", each, type="t", data=1, provenance=BY).status
            for each in tokens
        ]

    file = tmp_path / "tokens"
    file.write_text("acme:hush-1\r\n", encoding="utf-8-sig")
    with ArsServer(
        tmp_path / "data", location, env={"ARS_ACCOUNT_TOKEN_FILE": str(file)}
    ) as server:
        assert statuses() == [200, 401]
        file.write_text("other:hush-1\nacme:hush-2\n")
        assert server.reload() is None
        assert statuses() == [403, 200]
        for bad in ("", "hush-1\n"):
            file.write_text(bad)
            assert "ARS_ACCOUNT_TOKEN_FILE" in server.reload()
            assert statuses() == [403, 200]
        assert "hush" not in server.log
