"""What the library hands to a caller, or asks of one, can be imported from `reservoir`."""

from typing import get_args, get_type_hints

import pytest

import reservoir
from reservoir import InvalidEvent, Reservoir, ReservoirClosed


def is_public(kind):
    return kind.__name__ in reservoir.__all__ and getattr(reservoir, kind.__name__) is kind


def test_an_errors_response_has_a_public_type():
    assert is_public(type(ReservoirClosed().response()))


def test_a_body_that_does_not_fit_raises_a_public_error(buffer):
    buffer.append("text")
    with pytest.raises(InvalidEvent) as raised:
        buffer.claim()[0].json(type=int)
    assert is_public(raised.type)


@pytest.mark.parametrize(("method", "keywords"), [("find", "filters"), ("consume", "options")])
def test_keywords_that_a_wrapper_passes_on_have_a_public_type(method, keywords):
    [kind] = get_args(get_type_hints(getattr(Reservoir, method))[keywords])
    assert is_public(kind)
