"""Every file beside the database has its mode and its owner."""

import ctypes
import os

import pytest

from reservoir import Reservoir
from tests.storage.space.backlog import FEW, assert_reopens, opened
from tests.storage.space.tmpfs import needs_root, run_until_killed


def access_of(folder):
    stats = {path.name: path.stat() for path in folder.glob("*.db*")}
    assert len(stats) >= 4
    return {name: (s.st_mode & 0o777, s.st_uid, s.st_gid) for name, s in stats.items()}


def assert_alike(database):
    found = access_of(database.parent)
    assert found == dict.fromkeys(found, found[database.name])


@pytest.mark.parametrize("mode", [0o600, 0o660], ids=oct)
@pytest.mark.parametrize("early", [True, False], ids=["made so", "changed later"])
def test_a_start_on_a_full_disk_leaves_every_file_with_the_databases_mode(disk, mode, early):
    os.umask(0o022)
    if early:
        disk.db.touch()
        disk.db.chmod(mode)
    FEW.store(opened(disk)).close()
    disk.db.chmod(mode)
    disk.fill()
    with opened(disk) as buffer:
        assert_alike(disk.db)
        disk.unfill()
        assert_reopens(buffer)
        buffer.backup(disk.folder / "copy.db")
        assert_alike(disk.db)


def test_what_root_makes_beside_another_users_file_is_that_users(path):
    needs_root()
    path.touch(0o640)
    os.chown(path, 12345, 54321)
    with Reservoir.open(path, auto_maintain=False) as buffer:
        buffer.backup(path.with_name("copy.db"))
        assert_alike(path)


def test_a_link_in_the_place_of_a_headroom_file_gives_nothing_away(path, tmp_path):
    Reservoir.open(path).close()
    path.chmod(0o666)
    ballast, private = path.with_name(f"{path.name}-headroom"), tmp_path / "private"
    ballast.rename(private)
    private.chmod(0o600)
    ballast.symlink_to(private)
    Reservoir.open(path).close()
    assert private.stat().st_mode & 0o777 == 0o600


def test_a_database_that_is_made_writable_again_opens_for_its_owner(disk):
    def protected_while_running():
        buffer = FEW.store(opened(disk))
        disk.db.chmod(0o400)
        buffer.maintain()
        return buffer

    run_until_killed(protected_while_running)
    disk.db.chmod(0o600)
    drop_capabilities()
    with opened(disk) as buffer:
        assert FEW.drain(buffer) == FEW.seqs
        assert_alike(disk.db)


def drop_capabilities():
    """So that modes bind this process, as they do any user but root."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0
