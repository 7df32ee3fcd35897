"""What a reservoir should do, in plain Python with no storage. A refusal is returned."""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count

from tests.faults.model_room import QUOTAS, UNSETTLED, Refusal, Room, Stream


@dataclass
class Row:
    body: bytes = field(repr=False)
    size: int
    since: float
    state: str = "pending"
    due_at: float = 0
    attempts: int = 0
    claim: int | None = None  # the last one to take it
    held: bool = False  # whether that claim has yet to settle it


@dataclass
class Key:
    bodies: list[bytes] = field(repr=False)
    seqs: list[int]
    since: float
    may_be_gone: bool = False


@dataclass
class Model(Room):
    now: float = 0
    next_seq: int = 1
    # By stream, while refusals follow one another: when, and the most rows and bytes of any.
    refused: dict[str, tuple] = field(default_factory=dict)

    def visible(self):
        return sorted(
            (seq, name, row.state, row.attempts, row.size, row.body)
            for name, stream in self.streams.items()
            for seq, row in stream.rows.items()
        )

    def posture(self, name):
        """Why producers are refused: one just was and would be again, or nothing fits."""
        original = self.streams[self.streams[name].copy_of or name]
        rows, size = self._refused_lately(original.name) or (1, 1)
        return self.refusal(self.family(original), rows, max(size, 1))

    def declare(self, name, own, copy_of):
        before = deepcopy(self.streams)
        places = {stream.place for stream in self.streams.values()}
        new = Stream(name, next(place for place in count() if place not in places))
        new.paused = set(self.paused)
        stream = self.streams.setdefault(name, new)
        stream.own |= own
        stream.copy_of = None if copy_of == "off" else copy_of or stream.copy_of
        return self._unless_impossible(before)

    def drop(self, name, discard):
        before = deepcopy(self.streams)
        if name == "default":
            return Refusal("invalid_request")
        if not (stream := self.streams.get(name)):
            return Refusal("not_found")
        owes = any(row.state != "delivered" for row in stream.rows.values())
        if self.family(stream)[1:] or (owes and not discard):
            return Refusal("conflict")
        del self.streams[name]
        if not (refusal := self._unless_impossible(before)):
            self.refused.pop(name, None)
        return refusal

    def append(self, name, bodies, key=None, key_bytes=0):
        if not (stream := self.streams.get(name)):
            return Refusal("not_found")
        if stream.copy_of:
            return Refusal("invalid_request")
        self.unlatch(family := self.family(stream))
        if (known := stream.keys.get(key)) and known.bodies != bodies:
            return Refusal("idempotency_conflict")
        if (lately := self._refused_lately(name)) and not self.refusal(family, *lately):
            del self.refused[name]
        if known:
            return [(seq, True) for seq in known.seqs]
        sizes = [len(body) + key_bytes for body in bodies]
        if never := self.too_large(family, sizes):
            return never
        if refusal := self.refusal(family, len(sizes), sum(sizes)):
            rows, size = self._refused_lately(name) or (0, 0)
            self.refused[name] = self.now, max(rows, len(sizes)), max(size, sum(sizes))
            self.latch(refusal)
            return refusal
        stored = [self._store(member, bodies, sizes, key) for member in family]
        return [(seq, False) for seq in stored[0]]

    def pause(self, flow, name, is_paused):
        if name and name not in self.streams:
            return Refusal("not_found")
        if name and flow == "ingress" and self.streams[name].copy_of:
            return Refusal("invalid_request")
        for each in [self.streams[name]] if name else [self, *self.streams.values()]:
            (each.paused.add if is_paused else each.paused.discard)(flow)
        return None

    def replay(self, name, seq):
        """Into its own stream alone. Its key is remembered once more, so that it can be found."""
        row = (stream := self.streams[name]).rows[seq]
        if row.state != "delivered":
            return 0
        if self.too_large(self.family(stream), [row.size]):
            return Refusal("event_too_large")
        self.unlatch([stream])
        if refusal := self.refusal([stream], 1, row.size, heeds_pause=False):
            return refusal
        for figure, wanted in zip(QUOTAS, (1, row.size), strict=True):
            if (held := stream.holds(figure)) and held + wanted > self.room(stream, figure) / 2:
                return Refusal(figure, name)
        has_key = row.size > len(row.body)
        return len(self._store(stream, [row.body], [row.size], has_key and f"#{self.next_seq}"))

    def may_forget(self, name, key):
        known = name in self.streams and self.streams[name].keys.get(key)
        return known and known.may_be_gone

    def claim(self, name, claim, limit, lease_seconds, ordered, after):
        if "delivery" in (stream := self.streams[name]).paused:
            return []
        self._release_due(stream)
        taken = []
        for seq, row in stream.rows.items():
            if row.state not in UNSETTLED or seq <= after:
                continue
            if len(taken) == limit or (ordered and row.due_at):
                break
            if not row.due_at:
                row.state, row.due_at = "replaying", self.now + lease_seconds
                row.claim, row.held, row.attempts = claim, True, row.attempts + 1
                taken.append(seq)
        return taken

    def settle(self, how, leases, seconds=0):
        """A lease is (stream, claim, seq). One that is lost does not hold up the others."""
        if any(name not in self.streams for name, _, _ in leases):
            return Refusal("not_found")
        settled, lost = 0, False
        for name, claim, seq in leases:
            stream = self.streams[name]
            if row := stream.rows.get(seq):
                lost |= row.claim != claim
                if row.claim == claim and row.held:
                    self._settle(how, stream, seq, seconds)
                    settled += 1
        return Refusal("lease_lost") if lost else settled

    def transaction(self, leases, batches, *, despite_refusals):
        """Acknowledge, and append to several streams. Only the latches outlive a rollback."""
        before, outcomes = deepcopy((self.streams, self.next_seq)), []
        outcome = self.settle("ack", leases)
        if not isinstance(outcome, Refusal):
            for name, bodies in batches.items():
                outcomes.append(outcome := self.append(name, bodies))
                if isinstance(outcome, Refusal) and not despite_refusals:
                    break
            else:
                return outcomes
        self.streams, self.next_seq = before
        self.latch(outcome)
        return outcome

    def redrive(self, name, seqs):
        """With `seqs`, all or none. Without, as many as fit, and a refusal if none does."""
        stream = self.streams[name]
        rows = [stream.rows[seq] for seq in _dead_letters(stream, seqs)]
        while rows and (over := self.over_quota([stream], len(rows), sum(r.size for r in rows))):
            if seqs is not None or len(rows) == 1:
                return over
            rows.pop()
        self.unlatch([stream])
        for row in rows:
            row.state, row.since, row.attempts, row.claim = "pending", self.now, 0, None
        if seqs is None and not _dead_letters(stream, None):
            self.unlatch([stream])
        return len(rows)

    def purge(self, name, seqs):
        stream = self.streams[name]
        return len([stream.rows.pop(seq) for seq in _dead_letters(stream, seqs)])

    def maintain(self):
        self.unlatch(self.streams.values())
        for stream in self.streams.values():
            self._release_due(stream)
            for seq, row in list(stream.rows.items()):
                if row.state == "pending" and self._older(stream, row, "pending"):
                    row.state, row.since, row.due_at = "dead_letter", self.now, 0
                    row.claim, row.held = None, False
                elif row.state not in UNSETTLED and self._older(stream, row, row.state):
                    del stream.rows[seq]
        self.unlatch(self.streams.values())

    def too_many_delivered(self):
        figures = ("delivered_rows", "delivered_bytes")
        return [s for s in self.streams.values() if any(self.is_past(s, f) for f in figures)]

    def give_way(self, kept, *, disk_is_full=False):
        """Follow the file in what it is free to forget, given the seqs that it has kept."""
        for stream in self.streams.values() if disk_is_full else self.too_many_delivered():
            for seq, row in list(stream.rows.items()):
                if row.state == "delivered" and seq not in kept:
                    del stream.rows[seq]
        for stream in self.streams.values():
            too_many = self.is_past(stream, "key_rows")
            for key in stream.keys.values():
                states = {stream.rows[seq].state for seq in key.seqs if seq in stream.rows}
                if states <= {"delivered"} and (too_many or self._older(stream, key, "keys")):
                    key.may_be_gone = True

    def _unless_impossible(self, before):
        if self.is_possible():
            return None
        self.streams = before
        return Refusal("invalid_request")

    def _store(self, stream, bodies, sizes, key):
        seqs = list(range(self.next_seq, self.next_seq + len(bodies)))
        self.next_seq += len(bodies)
        stream.accepted += len(bodies)
        for seq, body, size in zip(seqs, bodies, sizes, strict=True):
            stream.rows[seq] = Row(body, size, self.now)
        if key:
            stream.keys[key] = Key(bodies, seqs, self.now)
        return seqs

    def _settle(self, how, stream, seq, seconds):
        row = stream.rows[seq]
        row.held = how == "extend"
        stream.acknowledged += how == "ack"
        if how == "extend":
            row.state, row.due_at = "replaying", self.now + seconds
        elif how == "retry":
            row.state, row.due_at = "pending", self.now + seconds if seconds else 0
        elif how == "ack" and self.setting(stream, "delivered") == 0:
            del stream.rows[seq]
        else:
            row.state = "delivered" if how == "ack" else "dead_letter"
            row.since, row.due_at = self.now, 0

    def _refused_lately(self, name):
        at, *wanted = self.refused.get(name, (self.now,))
        return wanted if self.now < at + 10 else None

    def _release_due(self, stream):
        for row in stream.rows.values():
            if 0 < row.due_at <= self.now:
                row.state, row.due_at = "pending", 0

    def _older(self, stream, thing, retention):
        age = self.setting(stream, retention)
        return age is not None and thing.since + age <= self.now


def _dead_letters(stream, seqs):
    chosen = [seq for seq in stream.rows if seqs is None or seq in seqs]
    return [seq for seq in chosen if stream.rows[seq].state == "dead_letter"]
