"""The tasks that this one depends on, and what their cards mean for it."""

import time
from typing import Callable, Dict, List, Optional, Set, Tuple

from tf1train.cluster.cards import Card, Peer, Phase
from tf1train.cluster.spec import Cluster, Task
from tf1train.console import log
from tf1train.errors import ClusterError, DataError, Diverged, Error, ModelError, PeerFailed
from tf1train.wording import first_few

# Another try would fail the same way, so these end the whole job.
_FATAL_IN_ANY_TASK = (DataError.exit_code, Diverged.exit_code, ModelError.exit_code)


class Peers:
    """The chief watches everyone, a worker watches the chief and the ps tasks, and a ps watches the chief."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._warned: Set[Tuple[Optional[str], str]] = set()
        is_ps = cluster.task in cluster.ps
        self.chief = None if cluster.is_chief or not cluster.ps else Peer(cluster.chief, wants_contract=not is_ps)
        self.ps = [] if is_ps else [Peer(task) for task in cluster.ps]
        self.workers = [Peer(task) for task in cluster.workers[1:]] if cluster.is_chief else []
        self.all = [*([self.chief] if self.chief else []), *self.ps, *self.workers]

    def worker(self, task: Task) -> Peer:
        return self.workers[self._cluster.workers.index(task) - 1]

    def missing_ps(self) -> List[Peer]:
        return [ps for ps in self.ps if not ps.answers or ps.phase == Phase.LEAVING]

    def ps_incarnations(self) -> List[Optional[str]]:
        return [ps.incarnation for ps in self.ps]

    def check(self, under_way: bool) -> None:
        """Raises what ends this task. Once the job is `under_way`, one wrongly started worker does not end it."""
        for peer in self.all:
            error = self._error_from(peer)
            if not error:
                continue
            is_misplaced = error.exit_code == ClusterError.exit_code
            if peer not in self.workers or error.exit_code in _FATAL_IN_ANY_TASK or (is_misplaced and not under_way):
                raise error
            if (peer.incarnation, error.problem) not in self._warned:
                self._warned.add((peer.incarnation, error.problem))
                log.warning(error)

    def _error_from(self, peer: Peer) -> Optional[Error]:
        if peer.is_stranger:
            return ClusterError(
                f"a stranger has the address of {peer.describe()}",
                "Stop that program, or give the task another port in every task's cluster spec.",
            )
        card = peer.card
        lines = self._disagreements(peer.task, card) if card else []
        if lines:
            return ClusterError(
                f"{self._cluster.task.name} and the task at {peer.task.address} disagree on the cluster:\n"
                + first_few(lines),
                "Give every task the same --ps_hosts and --worker_hosts (or TF_CONFIG cluster), and its own index.",
            )
        if card and card.phase == Phase.FAILED and peer not in self.ps:
            return PeerFailed(str(peer.task), card.trouble, card.exit_code)
        return None

    def _disagreements(self, task: Task, card: Card) -> List[str]:
        lines = [] if card.task == task.name else [f"that task is {task.name} here, and {card.task} there"]
        here, there = _addresses(self._cluster.jobs), _addresses(card.cluster)
        # A task may call itself by another name, such as 0.0.0.0.
        own = {self._cluster.task.name, card.task} & here.keys() & there.keys()
        for name in sorted({*here, *there} - own):
            if here.get(name) != there.get(name):
                lines.append(f"{name}: {here.get(name, 'absent')} here, {there.get(name, 'absent')} there")
        return lines

    def close(self) -> None:
        for peer in self.all:
            peer.close()
        wait_until(lambda: not any(peer.thread.is_alive() for peer in self.all), 0.5)


def _addresses(jobs: Dict[str, List[str]]) -> Dict[str, str]:
    return {
        f"{job} {index}": address.lower().replace("localhost:", "127.0.0.1:")
        for job, addresses in jobs.items()
        for index, address in enumerate(addresses)
    }


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
