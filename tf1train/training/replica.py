"""Everything that one worker's graph holds, built once and used by each of its sessions."""

import zlib
from pathlib import Path
from typing import Dict, List, Optional

from tf1train.cluster.devices import Devices
from tf1train.cluster.spec import Cluster
from tf1train.inputs.records import Records
from tf1train.runtime import tf
from tf1train.storage.paths import file_size
from tf1train.training.checkpoints import Checkpoints
from tf1train.training.fitting import saved_name, signature_of
from tf1train.training.graph import build_training_graph
from tf1train.training.job import Job
from tf1train.training.live_state import LiveState
from tf1train.training.queues import InputQueues
from tf1train.training.sync_updates import SyncUpdates
from tf1train.training.transfers import bundle_reads_and_statistics
from tf1train.training.updates import AsyncUpdates, Updates
from tf1train.wording import counted


class Replica:
    """Builds in the default graph."""

    def __init__(self, job: Job, cluster: Cluster, devices: Devices, folder: Optional[Path]) -> None:
        settings, data = job.settings, job.data
        assert data
        # Only the chief initialises; the others' seeds differ so that their dropout does.
        tf.set_random_seed(settings.seed + cluster.worker_index)
        self.graph = build_training_graph(job.model_fn, data, devices)
        if cluster.ps:
            bundle_reads_and_statistics(self.graph, devices)
        self.live = LiveState(self.graph, devices)
        self.updates: Updates
        gradients_per_step = 1
        if settings.sync_replicas and cluster.ps:
            gradients_per_step = settings.replicas_to_aggregate or cluster.num_workers
            self.updates = SyncUpdates(self.graph, cluster, devices, self.live.era, gradients_per_step)
        else:
            self.updates = AsyncUpdates(self.graph, cluster, devices)
        self.examples_per_step = self.graph.batch_size * gradients_per_step

        # What all workers must have in common. Hooks come later: the chief may have some of its own.
        variables = tf.global_variables()
        kinds = signature_of(variables)
        self.contract: Dict[str, str] = {
            "--train_steps": str(settings.train_steps),
            "--sync_replicas": str(settings.sync_replicas),
            "--replicas_to_aggregate": str(gradients_per_step),
            "--seed": f"{settings.seed}/{getattr(data, 'seed', settings.seed)}",
            **job.terms(),
            "--train_data": _describe_files(data._files) if isinstance(data, Records) else "",
            "--batch_size": str(self.graph.batch_size),
            **{each.op.name: f"{kinds[saved_name(each)]} on {each.device.rpartition('/')[0]}" for each in variables},
        }
        with devices.on_tower(0), tf.device("/device:CPU:0"):
            for hook in job.hooks:
                hook.begin()
        with tf.device(devices.host):
            self.queues = InputQueues(self.graph.inputs)
            self.checkpoints = Checkpoints(
                folder or Path(),
                self.graph,
                settings.keep_checkpoints,
                settings.keep_checkpoint_every_n_hours,
                self.examples_per_step,
            )
        self.live.finish()


def _describe_files(files: List[str]) -> str:
    """Workers' shares are disjoint only if all read the same files in the same order. Their paths may differ."""
    sizes = [file_size(file) for file in files]
    return f"{counted(len(files), 'file')} of {sum(sizes):,} bytes (order {zlib.crc32(str(sizes).encode()):08x})"
