"""Notices that nothing moves, says why, and in the end gives up."""

import enum
import math
import time
from dataclasses import dataclass
from typing import Callable, List, Optional

from tf1train.cluster.cards import Peer, Phase
from tf1train.cluster.peers import Peers
from tf1train.cluster.spec import Task
from tf1train.console import log
from tf1train.errors import Stalled, StartupTimeout
from tf1train.wording import first_few

_NOTICE_MISSING_SECS = 2
_NOTICE_STALL_SECS = 5
_NOTICE_CHORE_SECS = 30
_FIRST_BATCH_SECS = 15  # The input's graph is optimised first.
_REPEAT_SECS = 30
_MOST_REPRIEVES = 10  # Or a task that crashes and restarts for ever would keep the job waiting for ever.
_CHORE_GRACE_SECS = 60  # However short the timeouts, building a graph or writing a file takes a while.


class Doing(enum.Enum):
    CHORE = enum.auto()  # Work of this process alone.
    CLUSTER_CHORE = enum.auto()  # Work that needs the ps tasks.
    STEP = enum.auto()
    FOLLOWING = enum.auto()  # Waiting for the chief, whose own deadlines then hold for both.


@dataclass
class Diagnosis:
    text: str
    advice: str
    notice_secs: float
    is_startup: bool = False
    grace_secs: float = 0
    is_trouble: bool = True
    absence: str = ""  # Which tasks are not there, and how. When that changes, the wait is a new one.


class Watchdog:
    """The working thread tells it what it does; the main thread calls `check`, which never blocks."""

    def __init__(self, peers: Peers, startup_timeout_secs: float, stall_timeout_secs: float) -> None:
        self._peers = peers
        self._startup_timeout_secs = startup_timeout_secs
        self._stall_timeout_secs = stall_timeout_secs
        self.activity = (Doing.CHORE, "starting")
        self.has_stepped = False
        self._session_began_at: Optional[float] = None  # Until its first step, which also optimises the graph.
        self.owing: List[Task] = []
        self.awaited: Optional[Diagnosis] = None  # A wait that only the working thread knows of.
        self.starvation: Callable[[], str] = lambda: ""
        self.diagnosis: Optional[Diagnosis] = None
        self._idle_secs = self._chief_silent_secs = self._last_step_secs = 0.0
        self._absence, self._reprieves = "", 0
        self._checked_at = self._said_at = time.monotonic()

    def doing(self, kind: Doing, what: str) -> None:
        self.activity = (kind, what)

    def beat(self) -> None:
        """Something real has been achieved."""
        self._idle_secs, self._absence, self._reprieves = 0, "", 0

    def session_begins(self) -> None:
        self._session_began_at = time.monotonic()

    def stepped(self) -> None:
        self.has_stepped, self._session_began_at = True, None
        self._last_step_secs = min(self._idle_secs, 2 * self._last_step_secs + 1)  # One stall is no new normal.
        self.beat()

    def check(self) -> None:
        # Time in which this process was itself frozen counts against nobody.
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, 1.0), now
        chief = self._peers.chief
        self._idle_secs += elapsed
        self._chief_silent_secs = self._chief_silent_secs + elapsed if chief and not chief.answers else 0

        if chief and not chief.answers:
            self._judge(_waiting_for([chief]), self._chief_silent_secs)
            self.beat()  # This wait has a clock of its own.
        elif chief and self.activity[0] == Doing.FOLLOWING:
            self.beat()
            trouble = chief.card and chief.card.trouble
            self._say(Diagnosis(f"waiting for {chief.describe()}", "", 0, is_trouble=False) if trouble else None, 0)
        elif self._idle_secs > _NOTICE_MISSING_SECS / 2:
            diagnosis = self._diagnose()
            if self._absence not in ("", diagnosis.absence) and self._reprieves < _MOST_REPRIEVES:
                self._idle_secs, self._reprieves = 0, self._reprieves + 1
            self._absence = diagnosis.absence
            self._judge(diagnosis, self._idle_secs)
        else:
            self._say(None, 0)

    def _judge(self, diagnosis: Diagnosis, seconds: float) -> None:
        timeout = self._startup_timeout_secs if diagnosis.is_startup else self._stall_timeout_secs
        if seconds > timeout + diagnosis.grace_secs:
            error, flag = (StartupTimeout, "startup") if diagnosis.is_startup else (Stalled, "stall")
            raise error(
                f"gave up after {seconds:.0f} s: {diagnosis.text}",
                f"{diagnosis.advice} To wait longer, raise --{flag}_timeout_secs.".strip(),
            )
        self._say(diagnosis if seconds > diagnosis.notice_secs else None, seconds)

    def _say(self, diagnosis: Optional[Diagnosis], seconds: float) -> None:
        is_news = diagnosis and (not self.diagnosis or diagnosis.text != self.diagnosis.text)
        if diagnosis and (is_news or time.monotonic() - self._said_at > _REPEAT_SECS):
            self._said_at = time.monotonic()
            say = log.warning if diagnosis.is_trouble and not diagnosis.is_startup else log.info
            say(diagnosis.text + (f" [{seconds:.0f} s]" if seconds else ""))
        self.diagnosis = diagnosis

    def _diagnose(self) -> Diagnosis:
        kind, what = self.activity
        notice_secs = max(_NOTICE_STALL_SECS, 3 * self._last_step_secs)
        missing = [] if kind == Doing.CHORE else self._peers.missing_ps()
        if missing:
            return _waiting_for(missing)
        if self.awaited:
            return self.awaited
        if kind == Doing.STEP and self.owing:
            return self._owed_gradients(what, notice_secs)
        session_age = time.monotonic() - (self._session_began_at or -math.inf)
        starvation = self.starvation()
        if starvation:
            advice = "Check that the files can be read, and whatever fills the queue."
            notice_secs = _NOTICE_STALL_SECS if session_age > _FIRST_BATCH_SECS else math.inf
            return Diagnosis(f"starved of input while {what}: {starvation}", advice, notice_secs)
        if kind == Doing.STEP and session_age < _CHORE_GRACE_SECS:
            text = f"still {what}; TensorFlow optimises the graph in a session's first step"
            notice_secs = 0 if session_age > _NOTICE_CHORE_SECS else math.inf
            return Diagnosis(text, "", notice_secs, grace_secs=_CHORE_GRACE_SECS, is_trouble=False)
        if kind == Doing.STEP:
            text = f"still {what}, though no input queue is empty and no task is missing"
            advice = "The step is slow, or is stuck in a py_func, a hook or a tf.data iterator."
            return Diagnosis(text, advice, notice_secs, grace_secs=_CHORE_GRACE_SECS if self._session_began_at else 0)
        is_startup = not self.has_stepped
        return Diagnosis(f"still {what}", "", _NOTICE_CHORE_SECS, is_startup, _CHORE_GRACE_SECS, is_trouble=False)

    def _owed_gradients(self, what: str, notice_secs: float) -> Diagnosis:
        debtors = [self._peers.worker(task) for task in self.owing]
        names = first_few([peer.describe() for peer in debtors], 5, "; ")
        starting = all(not peer.card or (peer.answers and peer.phase == Phase.STARTING) for peer in debtors)
        return Diagnosis(
            f"{what}: waiting for the gradient of {names}",
            "Start or restart that worker. With --replicas_to_aggregate, a job can do without some.",
            notice_secs if all(peer.answers for peer in debtors) else _NOTICE_MISSING_SECS,
            is_startup=starting,
            absence=_absence([peer for peer in debtors if not peer.answers or peer.phase != Phase.TRAINING]),
        )


def _waiting_for(missing: List[Peer]) -> Diagnosis:
    never_seen = all(peer.card is None for peer in missing)
    return Diagnosis(
        f"waiting for {first_few([peer.describe() for peer in missing], 5, '; and ')}",
        "Start that task, and check its address and the firewall. If the job has already ended, nothing is wrong."
        if never_seen
        else "See that task's log. Start the job again, and it resumes.",
        _NOTICE_MISSING_SECS,
        is_startup=never_seen,
        absence=_absence(missing),
    )


def _absence(peers: List[Peer]) -> str:
    return ", ".join(f"{peer.task.name} {peer.incarnation} {peer.phase}" for peer in peers)
