"""What every task has, whatever its role: a server, a card, peers, a watchdog, signals, and an orderly end."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Iterator, Optional

from tf1train.background import in_background
from tf1train.cluster.cards import OwnCard, Phase
from tf1train.cluster.peers import Peers, wait_until
from tf1train.cluster.server import start_server
from tf1train.cluster.spec import Cluster
from tf1train.console import log
from tf1train.errors import Error, Interrupted, JobDirError, PeerFailed, SetupError, StorageError
from tf1train.runtime import tf
from tf1train.storage import mirror, uploads
from tf1train.training import job_dir
from tf1train.training.checkpoint_files import Checkpoint
from tf1train.training.claim import Claim
from tf1train.training.settings import Settings
from tf1train.training.status import Status, read_status
from tf1train.training.watchdog import Watchdog

TICK_SECS = 0.1
_FAREWELL_SECS = 5
_STATUS_SECS = 0.5


class RunningTask:
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        folder: Optional[Path],
        layout: job_dir.Layout,
        claim: Optional[Claim],
        config: tf.ConfigProto,
    ) -> None:
        self.cluster = cluster
        self.folder = folder
        self.layout = layout
        self.claim = claim  # The chief has one.
        self.checkpoints = folder and folder / layout.checkpoints
        self.status = Status(train_steps=settings.train_steps)
        self.signal: Optional[int] = None
        self._started = time.time()
        self._server = start_server(cluster, config) if cluster.ps else None
        self.target = self._server.target if self._server else ""
        self.own = OwnCard(cluster, self._server)
        self.card = self.own.card
        self.peers = Peers(cluster)
        self.watchdog = Watchdog(self.peers, settings.startup_timeout_secs, settings.stall_timeout_secs)
        self._ended = threading.Event()
        self._announced_at: Optional[float] = None
        self._looked_at_folder = 0.0
        self._look: Optional[Future] = None
        if cluster.ps:
            log.info(f"{cluster.task} is up")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Tells the other tasks and the job directory how the block ends."""
        writer = in_background(self._keep_status, "status") if self.cluster.is_chief else None
        try:
            with self._catching_signals():
                yield
                uploads.finish()
            self.announce(Phase.FINISHED)
            self.status.state, self.status.detail, self.status.exit_code = "finished", "", 0
        except BaseException as error:
            self._note_failure(error)
            try:
                uploads.finish()
            except Error as also:
                log.warning(also)
            raise
        finally:
            self._ended.set()
            if writer:
                wait_until(writer.done, _FAREWELL_SECS)
            self._wait_until_heard()
            self.own.close()
            self.peers.close()

    def check(self) -> None:
        """Raises whatever ends this task early."""
        if self.signal:
            raise Interrupted(self.signal)
        if self.claim:
            self.claim.check()
        uploads.check()
        if self.card.phase != Phase.FINISHED:
            self.peers.check(under_way=self.watchdog.has_stepped)
        self.watchdog.check()
        diagnosis = self.watchdog.diagnosis
        self.card.trouble = diagnosis.text if diagnosis else ""

    def enter(self, phase: Phase) -> None:
        """A thread that was left behind cannot take back the news of the end."""
        if not self._announced_at:
            self.card.phase = phase

    def announce(self, phase: Phase) -> None:
        """How this task ends."""
        self._announced_at = self._announced_at or time.monotonic()
        self.card.phase = phase

    def chief_has_finished(self) -> bool:
        """By its card or, for a task that came too late to see that, by the job directory. Raises its failure."""
        chief = self.peers.chief
        if chief and chief.phase == Phase.FINISHED:
            return True
        if not self.folder or (chief and chief.answers) or time.monotonic() - self._looked_at_folder < _STATUS_SECS:
            return False
        if not mirror.url_of(self.folder):
            self._looked_at_folder = time.monotonic()
            return self._folder_shows_the_end()
        # A bucket may take minutes to answer, and a ps or a worker need not be allowed into it.
        look = self._look = self._look or in_background(self._folder_shows_the_end, "reading the status")
        if look.done():
            self._look, self._looked_at_folder = None, time.monotonic() + 2
            with contextlib.suppress(StorageError, SetupError):
                return look.result()
        return False

    def _folder_shows_the_end(self) -> bool:
        assert self.folder
        status = read_status(self.folder)
        if not status:
            return False
        is_this_run = status.updated > self._started
        if status.trained and (is_this_run or self._has_final_checkpoint(status.step)):
            return True
        if status.state == "failed" and is_this_run:
            raise PeerFailed("the chief", status.detail, status.exit_code or 1)
        return False

    def _has_final_checkpoint(self, step: int) -> bool:
        """Otherwise the status is an earlier run's, and a chief that is about to start has work to do."""
        assert self.checkpoints
        steps = self.status.train_steps
        try:
            return bool(steps and step >= steps and Checkpoint.read(self.checkpoints / f"model.ckpt-{step}"))
        except JobDirError:
            return False

    def _note_failure(self, error: BaseException) -> None:
        message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        stopped = isinstance(error, Interrupted)
        self.status.state, self.status.detail = "stopped" if stopped else "failed", message
        self.status.exit_code = error.exit_code if isinstance(error, Error) else 1
        if self.card.phase != Phase.FINISHED:
            self.card.trouble, self.card.exit_code = "" if stopped else message, self.status.exit_code
            self.announce(Phase.LEAVING if stopped else Phase.FAILED)

    def _wait_until_heard(self) -> None:
        """The news lives only as long as this task's server."""
        if not self.cluster.is_chief:
            if self.peers.chief and self.peers.chief.answers and self.card.phase != Phase.FINISHED:
                time.sleep(1)
            return
        if self.card.phase == Phase.LEAVING:
            time.sleep(0.5 if self.cluster.ps else 0)
            return

        def all_know() -> bool:
            # A task that was never seen may be starting right now.
            return all(
                peer.phase in (Phase.FINISHED, Phase.FAILED) or (peer.card and peer.is_down) for peer in self.peers.all
            )

        wait_until(all_know, _FAREWELL_SECS - (time.monotonic() - (self._announced_at or 0)))

    def _keep_status(self) -> None:
        assert self.claim
        while not self._ended.is_set():
            shown = Status(**vars(self.status))
            diagnosis = self.watchdog.diagnosis
            if diagnosis:
                shown.detail = diagnosis.text
                if diagnosis.is_trouble:
                    shown.state = "waiting" if diagnosis.is_startup else "stalled"
                    shown.steps_per_sec = shown.examples_per_sec = 0.0
            self.claim.write_status(shown)
            self._ended.wait(_STATUS_SECS)
        self.claim.write_status(self.status, is_last=True)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The main thread never enters TensorFlow, so a plain handler always gets to run."""

        def on_signal(number: int, frame: Any) -> None:
            if self.signal == number == signal.SIGINT:  # A second Ctrl-C means now.
                os._exit(128 + number)
            self.signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
