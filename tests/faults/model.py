"""What a reservoir should do, in plain Python with no storage. A refusal returns its reason."""

from dataclasses import dataclass, field

UNSETTLED = ("pending", "replaying")
REASONS = ("pending_rows", "pending_bytes", "dead_letters")


@dataclass
class Row:
    body: bytes
    size: int
    since: float
    state: str = "pending"
    due_at: float = 0
    attempts: int = 0
    claim: int | None = None  # the last one to take it
    held: bool = False  # whether that claim has yet to settle it


@dataclass
class Key:
    bodies: list[bytes]
    seqs: list[int]
    since: float
    may_be_gone: bool = False


@dataclass
class Model:
    limits: dict
    retention: dict
    now: float = 0
    next_seq: int = 1
    rows: dict[int, Row] = field(default_factory=dict)
    keys: dict[str, Key] = field(default_factory=dict)
    refused: list[tuple] = field(default_factory=list)  # (rows, bytes) of each, in the present run
    refused_at: float = 0

    def visible(self):
        return [(seq, r.state, r.attempts, r.size, r.body) for seq, r in self.rows.items()]

    def posture(self):
        """Why producers are refused: one just was and would be again, or nothing fits."""
        reasons = {self.refusal(*wanted) for wanted in (*self._refused_lately(), (1, 1))}
        return next((r for r in REASONS if r in reasons), None)

    def append(self, bodies, key=None, key_bytes=0):
        if not any(self.refusal(*wanted) for wanted in self._refused_lately()):
            self.refused = []
        if known := self.keys.get(key):
            if known.bodies != bodies:
                return "idempotency_conflict"
            return [(seq, True) for seq in known.seqs]
        sizes = [len(body) + key_bytes for body in bodies]
        if reason := self._too_large(sizes):
            return reason
        if reason := self.refusal(len(sizes), sum(sizes)):
            self.refused = [*self._refused_lately(), (len(sizes), sum(sizes))]
            self.refused_at = self.now
            return reason
        seqs = list(range(self.next_seq, self.next_seq + len(bodies)))
        self.next_seq += len(bodies)
        for seq, body, size in zip(seqs, bodies, sizes, strict=True):
            self.rows[seq] = Row(body, size, self.now)
        if key:
            self.keys[key] = Key(bodies, seqs, self.now)
        return [(seq, False) for seq in seqs]

    def refusal(self, rows, size):
        dead = self._sizes("dead_letter")
        too_many = self._past("max_dead_letter_rows", len(dead))
        too_much = self._past("max_dead_letter_bytes", sum(dead))
        return self._over_quota(rows, size) or ("dead_letters" if too_many or too_much else None)

    def may_forget(self, key):
        return key in self.keys and self.keys[key].may_be_gone

    def claim(self, claim, limit, lease_seconds, ordered, after):
        self._release_due()
        taken = []
        for seq, row in self.rows.items():
            if row.state not in UNSETTLED or seq <= after:
                continue
            if len(taken) == limit or (ordered and row.due_at):
                break
            if not row.due_at:
                row.state, row.due_at = "replaying", self.now + lease_seconds
                row.claim, row.held, row.attempts = claim, True, row.attempts + 1
                taken.append(seq)
        return taken

    def settle(self, how, claim, seqs, seconds=0):
        rows = {seq: self.rows[seq] for seq in seqs if seq in self.rows}
        held = {seq: row for seq, row in rows.items() if row.claim == claim and row.held}
        for seq, row in held.items():
            row.held = how == "extend"
            if how == "extend":
                row.state, row.due_at = "replaying", self.now + seconds
            elif how == "retry":
                row.state, row.due_at = "pending", self.now + seconds if seconds else 0
            elif how == "ack" and self.retention["delivered"] == 0:
                del self.rows[seq]
            else:
                row.state = "delivered" if how == "ack" else "dead_letter"
                row.since, row.due_at = self.now, 0
        return "lease_lost" if any(row.claim != claim for row in rows.values()) else len(held)

    def redrive(self, seqs):
        """With `seqs`, all or none. Without, as many as fit, and a refusal if none does."""
        rows = [self.rows[seq] for seq in self._dead_letters(seqs)]
        while rows and (reason := self._over_quota(len(rows), sum(row.size for row in rows))):
            if seqs is not None or len(rows) == 1:
                return reason
            rows.pop()
        for row in rows:
            row.state, row.since, row.attempts, row.claim = "pending", self.now, 0, None
        return len(rows)

    def purge(self, seqs):
        return len([self.rows.pop(seq) for seq in self._dead_letters(seqs)])

    def maintain(self):
        self._release_due()
        for seq, row in list(self.rows.items()):
            if row.state == "pending" and self._older(row, "pending"):
                row.state, row.since, row.due_at = "dead_letter", self.now, 0
                row.claim, row.held = None, False
            elif row.state not in UNSETTLED and self._older(row, row.state):
                del self.rows[seq]
        for key in self.keys.values():
            states = {self.rows[seq].state for seq in key.seqs if seq in self.rows}
            key.may_be_gone |= self._older(key, "keys") and states <= {"delivered"}

    def _refused_lately(self):
        return self.refused if self.now < self.refused_at + 10 else []

    def _release_due(self):
        for row in self.rows.values():
            if 0 < row.due_at <= self.now:
                row.state, row.due_at = "pending", 0

    def _older(self, thing, retention):
        age = self.retention[retention]
        return age is not None and thing.since + age <= self.now

    def _dead_letters(self, seqs):
        chosen = [seq for seq in self.rows if seqs is None or seq in seqs]
        return [seq for seq in chosen if self.rows[seq].state == "dead_letter"]

    def _sizes(self, *states):
        return [row.size for row in self.rows.values() if row.state in states]

    def _past(self, limit, amount):
        return self.limits[limit] is not None and amount > self.limits[limit]

    def _over_quota(self, rows, size):
        sizes = self._sizes(*UNSETTLED)
        if self._past("max_pending_rows", len(sizes) + rows):
            return "pending_rows"
        return "pending_bytes" if self._past("max_pending_bytes", sum(sizes) + size) else None

    def _too_large(self, sizes):
        if self._past("max_event_bytes", max(sizes)) or self._past("max_pending_bytes", max(sizes)):
            return "event_too_large"
        paused = self.limits["max_pending_rows"] == 0
        too_many = not paused and self._past("max_pending_rows", len(sizes))
        too_much = self._past("max_pending_bytes", sum(sizes))
        return "batch_too_large" if too_many or too_much else None
