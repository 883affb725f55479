"""A worker's loop: wait for the cluster, open a session, take steps, and start over when the session is lost."""

import threading
import time
from typing import Optional

from tf1train.background import Probe
from tf1train.cluster.cards import Phase
from tf1train.cluster.peers import wait_until
from tf1train.console import log
from tf1train.errors import ClusterError, DataError, Diverged, Error
from tf1train.runtime import tf
from tf1train.training.checkpoints import DIVERGED_ADVICE
from tf1train.training.chief import Chief
from tf1train.training.fitting import differences
from tf1train.training.graph import NOT_FINITE
from tf1train.training.op_failures import op_failure
from tf1train.training.replica import Replica
from tf1train.training.report import Reporter
from tf1train.training.sessions import ConnectionLost, Link, SessionPlan
from tf1train.training.task import TICK_SECS, RunningTask
from tf1train.training.watchdog import Doing
from tf1train.wording import first_few

_NEWS_SECS = 1.5  # Long enough for the cards to show that a ps has died.


class Loop:
    """Runs on a thread of its own, so that the main thread can give up on it. Only the chief's loop has a `chief`."""

    def __init__(
        self,
        task: RunningTask,
        replica: Replica,
        plan: SessionPlan,
        chief: Optional[Chief],
        summary_steps: int,
        stop: threading.Event,
    ) -> None:
        self._task = task
        self._replica = replica
        self._plan = plan
        self._chief = chief
        self._summary_steps = summary_steps
        self._watchdog = task.watchdog
        self._ps_incarnations = task.peers.ps_incarnations()
        self._has_used_input = False
        self._stop = stop
        self.link: Optional[Link] = None  # While a session is being opened, used or closed.

    def run(self) -> bool:
        """True when the chief has trained to the end. Any other worker's loop ends only when it is stopped."""
        while self._wait_for_cluster():
            link = self.link = Link()
            try:
                with self._replica.graph.loss.graph.as_default():
                    self._plan.run(link, self._prepare, self._take_steps)
            except (ConnectionLost, tf.errors.OpError) as error:
                if link.is_cut:
                    return False
                if not isinstance(error, ConnectionLost) and not self._ps_has_just_gone():
                    raise op_failure(error) from None
                link.job_is_over = False
                self._note_loss(error)
            if link.is_cut:
                return False
            self.link = None
            if self._chief and link.job_is_over:
                return True
            self._task.enter(Phase.WAITING)
        return False

    def ps_was_replaced(self) -> bool:
        return self._task.peers.ps_incarnations() != self._ps_incarnations

    def _ps_has_just_gone(self) -> bool:
        """A dying ps causes errors of nearly every kind."""
        peers = self._task.peers
        return bool(peers.ps) and wait_until(lambda: peers.missing_ps() or self.ps_was_replaced(), _NEWS_SECS)

    def _note_loss(self, error: Exception) -> None:
        self._task.enter(Phase.WAITING)
        cause = str(error) if isinstance(error, ConnectionLost) else "a ps has gone"
        if self._watchdog.activity[1] != f"reconnecting after: {cause}":
            log.warning(f"lost the session with the cluster ({cause}); opening a new one")
        self._watchdog.doing(Doing.CLUSTER_CHORE, f"reconnecting after: {cause}")
        self._stop.wait(0.5)

    def _wait_for_cluster(self) -> bool:
        peers = self._task.peers
        if not self._watchdog.activity[1].startswith("reconnecting"):
            self._watchdog.doing(Doing.CLUSTER_CHORE, "opening a session")
        activity = self._watchdog.activity
        while not self._stop.is_set():
            chief = peers.chief
            if chief and not (chief.answers and chief.phase == Phase.TRAINING and chief.contract):
                self._watchdog.doing(Doing.FOLLOWING, "waiting for the chief")
            else:
                self._watchdog.doing(*activity)
                if not peers.missing_ps():
                    self._check_contract()
                    self._ps_incarnations = peers.ps_incarnations()
                    return True
            time.sleep(TICK_SECS / 2)
        return False

    def _check_contract(self) -> None:
        chief = self._task.peers.chief
        theirs = chief and chief.contract
        lines = differences(self._replica.contract, theirs, "here", "on the chief") if theirs else []
        if chief and lines:
            raise ClusterError(
                f"{self._task.cluster.task.name} and {chief.task} disagree on the model or its settings:\n"
                + first_few(lines),
                "Start every worker with the same code, flags and data.",
            )

    def _prepare(self, link: Link) -> None:
        assert self._chief
        self._chief.prepare(link)

    def _take_steps(self, link: Link) -> None:
        reporter = self._join(link)
        try:
            self._step_until_halted(link, reporter)
        except Error as error:
            if self._chief and not isinstance(error, Diverged):
                self._chief.save_if_possible(link)
            raise
        finally:
            reporter.close()
            self._watchdog.owing = []
            self._watchdog.starvation = lambda: ""
        if self._chief:
            self._chief.halt(link)
            if link.job_is_over:
                reporter.log_total()

    def _join(self, link: Link) -> Reporter:
        replica, cluster = self._replica, self._task.cluster
        era = replica.live.read(link)
        if not era:
            raise ConnectionLost("the chief has not yet set the variables")
        batches = replica.updates.join(link, era)
        first_batch = batches * cluster.num_workers + cluster.worker_index
        link.run(replica.graph.drop_staged)
        replica.queues.start_ours(link, era.first_example, first_batch, cluster.num_workers, replica.graph.batch_size)
        self._task.status.step, self._task.status.state = replica.updates.step, "training"
        self._task.enter(Phase.TRAINING)
        self._watchdog.session_begins()
        self._watchdog.starvation = Probe(lambda: replica.queues.describe_starvation(link))
        if self._chief:
            self._chief.begin(link, replica.updates.step)
        events = self._chief.events if self._chief else None
        return Reporter(
            replica.graph, self._task.status, replica.queues, events, self._summary_steps, replica.examples_per_step
        )

    def _step_until_halted(self, link: Link, reporter: Reporter) -> None:
        updates, status = self._replica.updates, self._task.status
        while self._goes_on(link):
            if self._is_done(link):  # Only the chief ends the job: it may yet have to go back to a checkpoint.
                self._watchdog.doing(Doing.FOLLOWING, "waiting for the chief to finish")
                time.sleep(TICK_SECS / 2)
                continue
            waits = not self._chief and not updates.has_turn()
            self._watchdog.doing(Doing.FOLLOWING if waits else Doing.STEP, f"computing step {updates.step + 1}")
            results = self._advance(link, reporter)
            self._watchdog.owing = updates.owing
            if results:
                self._has_used_input = True
                reporter.note_batch(results)
                self._watchdog.beat()
            if updates.step > status.step:
                self._watchdog.stepped()
                reporter.note_step(updates.step)
                if self._chief:
                    self._chief.after_step(link, updates.step)

    def _advance(self, link: Link, reporter: Reporter) -> Optional[dict]:
        updates = self._replica.updates
        assert link.coordinator
        try:
            try:
                return updates.advance(link, reporter.fetches())
            finally:
                with link.noticing_loss():  # A failed queue runner is the real cause of whatever the step then met.
                    link.coordinator.raise_requested_exception()
        except tf.errors.OutOfRangeError:
            self._note_end_of_input(link)
            return None
        except tf.errors.OpError as error:
            if NOT_FINITE in error.message:
                problem = f"the loss is NaN or infinite at step {updates.step + 1}"
                raise (
                    self._replica.checkpoints.diverged(problem) if self._chief else Diverged(problem, DIVERGED_ADVICE)
                ) from None
            if self._ps_has_just_gone():
                raise ConnectionLost("a ps has gone") from None
            raise op_failure(error) from None

    def _note_end_of_input(self, link: Link) -> None:
        if not self._has_used_input:
            raise DataError("the input ended before it gave one batch", "Check that its files hold enough records.")
        if self._task.status.train_steps:
            log.warning(f"the input ended at step {self._replica.updates.step}, before --train_steps")
        link.input_ended = True

    def _is_done(self, link: Link) -> bool:
        updates, steps = self._replica.updates, self._task.status.train_steps
        # An async worker whose input has ended can leave the rest to the others.
        if link.stop_requested or (link.input_ended and (self._chief or updates.is_sync)):
            self._task.card.wants_to_end = True
        return link.stop_requested or link.input_ended or bool(steps and updates.step >= steps)

    def _goes_on(self, link: Link) -> bool:
        peers = self._task.peers
        if link.is_cut or self.ps_was_replaced() or any(ps.is_down for ps in peers.ps):
            raise ConnectionLost("a ps has gone")
        if peers.chief:
            link.job_is_over = peers.chief.phase in (Phase.CLOSING, Phase.FINISHED)
            return peers.chief.phase == Phase.TRAINING and not self._stop.is_set()
        link.job_is_over = self._is_done(link) or any(peer.card and peer.card.wants_to_end for peer in peers.workers)
        return not (link.job_is_over or self._stop.is_set() or any(ps.phase == Phase.LEAVING for ps in peers.ps))
