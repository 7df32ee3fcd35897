"""A program written against a release keeps working."""

import pytest

from tests.compat import RELEASES, releases, surface


@pytest.fixture(scope="module")
def today():
    return surface.describe()


@pytest.mark.parametrize("release", releases())
def test_all_that_a_release_offered_is_still_there(release, today):
    released = (RELEASES / release / "surface.txt").read_text().splitlines()
    assert released
    if breaks := surface.breaks(released, today):
        pytest.fail("\n".join([f"Programs written for {release} would break:", *breaks]), False)
