"""Copies the callers' own tables, with their indexes, views and triggers."""

from itertools import count

import apsw
import apsw.ext

from reservoir.storage.salvage.catalog import Catalog, Definition
from reservoir.storage.salvage.report import Report, gap_at, spans
from reservoir.storage.salvage.trees import Row, Tree
from reservoir.storage.sqlite.database import Database

REFUSED = (apsw.ConstraintError, apsw.MismatchError, apsw.SQLError)

_ROWID_NAMES = ("rowid", "_rowid_", "oid")
_VIRTUAL = 2  # a generated column that is not stored
_COLUMNS = "SELECT name, hidden, pk FROM pragma_table_xinfo(?) ORDER BY cid"
_KEY_INDEX = """SELECT c.name FROM pragma_index_list(?) AS i, pragma_index_xinfo(i.name) AS c
WHERE i.origin = 'pk' ORDER BY c.seqno"""


class Inserter:
    """Puts rows, as they were stored, into a table of the new file."""

    def __init__(self, db: Database, table: str) -> None:
        self._db, self._table = db, table
        columns = db.execute(_COLUMNS, (table,)).fetchall()
        key_index = [str(name) for (name,) in db.execute(_KEY_INDEX, (table,))]
        self.has_rowids = not db.value("SELECT wr FROM pragma_table_list(?)", (table,))
        self.columns = [str(name) for name, hidden, _ in columns if hidden != _VIRTUAL]
        self._left_out = {name for name, hidden, _ in columns if hidden}
        self._rowid: list[str] = []
        if not self.has_rowids:
            self.columns = key_index  # the key is stored first
        elif not key_index and (aliases := [str(name) for name, _, pk in columns if pk]):
            self._rowid = aliases
            self._left_out.update(aliases)
        else:
            taken = {str(name).lower() for name, _, _ in columns}
            self._rowid = [name for name in _ROWID_NAMES if name not in taken][:1]
        self._statements: dict[int, tuple[str, list[int]]] = {}

    def insert(self, row: Row) -> bool:
        """False if the table refuses it. Columns added since it was written get their defaults."""
        if (width := len(row.values)) > len(self.columns):
            return False
        sql, kept = self._statements.get(width) or self._prepare(width)
        try:
            self._db.execute(sql, [row.rowid] * len(self._rowid) + [row.values[at] for at in kept])
        except REFUSED:
            return False
        return True

    def _prepare(self, width: int) -> tuple[str, list[int]]:
        kept = [at for at in range(width) if self.columns[at] not in self._left_out]
        names = [*self._rowid, *(self.columns[at] for at in kept)]
        # OR ABORT overrides a table's own ON CONFLICT, which could drop rows unnoticed.
        sql = f"""INSERT OR ABORT INTO {_quoted(self._table)} ({", ".join(map(_quoted, names))})
        VALUES ({", ".join("?" * len(names))})"""
        return self._statements.setdefault(width, (sql, kept))


def copy_all(catalog: Catalog, db: Database, report: Report) -> None:
    theirs = [
        each
        for each in catalog.definitions
        if each.sql and not each.table.lower().startswith(("reservoir_", "sqlite_"))
    ]
    for table in (each for each in theirs if each.type == "table" and each.root):
        if _define(db, table, report):
            _copy_rows(catalog, db, table.name, table.root, report)
        else:
            _keep_nameless(Tree(catalog.pages, table.root), db, report)
    for tree in catalog.nameless(None):
        _keep_nameless(tree, db, report)
    # The rest comes after the rows, so that no trigger fires for them a second time.
    for table in (each for each in theirs if each.type == "table" and not each.root):
        _define_virtual(db, table)
    for kind in ("index", "view", "trigger"):
        for definition in (each for each in theirs if each.type == kind):
            _define(db, definition, report)
    if (counters := catalog.named("sqlite_sequence")) and db.table_exists(None, "sqlite_sequence"):
        _copy_counters(counters, db, report)


def _copy_rows(catalog: Catalog, db: Database, table: str, root: int, report: Report) -> None:
    inserter = Inserter(db, table)
    tree = Tree(catalog.pages, root, has_rowids=inserter.has_rowids)
    for row in report.reading(tree, f"Copying the table {table!r}"):
        if not (row.in_order and inserter.insert(row)):
            tree.gaps.append(gap_at(tree, row))
    if tree.gaps:
        which = f" (rowids: {spans(tree.gaps)})" if inserter.has_rowids else ""
        report.losses.append(f"the table {table} may lack rows{which}")


def _define(db: Database, definition: Definition, report: Report) -> bool:
    kind, name, _, _, sql = definition
    exists = "SELECT count(*) FROM sqlite_schema WHERE type = ? AND name = ?"
    try:
        # SQLite itself reads only the first statement of a definition, so run no more than that.
        first = apsw.ext.query_info(db, str(sql)).first_query
        if first.startswith("CREATE "):
            db.execute(first)
        why = "" if db.value(exists, (kind, name)) else "its definition is damaged"
    except (*REFUSED, ValueError) as error:
        why = str(error)
    if why:
        report.losses.append(f"the {kind} {name} could not be made: {why}")
    return not why


def _define_virtual(db: Database, table: Definition) -> None:
    """Its content is in ordinary tables, which are copied. CREATE would make those anew."""
    db.pragma("writable_schema", "ON")
    db.execute("INSERT INTO sqlite_schema VALUES (?, ?, ?, ?, ?)", table)
    db.pragma("writable_schema", "RESET")


def _copy_counters(counters: Tree, db: Database, report: Report) -> None:
    """Those of AUTOINCREMENT. Copying has set each only as high as the rows that are left."""
    for row in counters:
        if len(row.values) == 2:
            db.execute("DELETE FROM sqlite_sequence WHERE name = ?", row.values[:1])
            db.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", row.values)
    if counters.gaps:
        report.losses.append("AUTOINCREMENT may give out the ids of deleted rows again")


def _keep_nameless(tree: Tree, db: Database, report: Report) -> None:
    name = next(n for at in count(1) if not db.table_exists(None, n := f"salvaged_{at}"))
    width = max((len(row.values) for row in tree), default=1)
    db.execute(f"CREATE TABLE {name} ({', '.join(f'c{at}' for at in range(width))})")
    inserter = Inserter(db, name)
    rows = sum(map(inserter.insert, report.reading(tree, f"Copying the table {name!r}")))
    report.losses.append(f"a table's definition is lost; {rows} of its rows are now in {name}")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
