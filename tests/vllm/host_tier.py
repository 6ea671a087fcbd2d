"""Lets vLLM's own offloading connector run with no GPU. It is imported by vLLM, and never by the picker.

vLLM still decides what is offloaded, evicted, counted and published. Only its CUDA copy is replaced.
"""

from time import perf_counter

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class HostTier(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return _Worker([cache.tensor for cache in kv_caches.tensors], self.num_chunks)


class _Worker(OffloadingWorker):
    def __init__(self, device, host_blocks):
        self._layers = [{"device": t, "host": t.new_zeros(host_blocks, *t.shape[1:])} for t in device]
        self._results = []

    def submit_store(self, job_id, src_spec, dst_spec):
        return self._transfer(job_id, "device", src_spec, "host", dst_spec)

    def submit_load(self, job_id, src_spec, dst_spec):
        return self._transfer(job_id, "host", src_spec, "device", dst_spec)

    def get_finished(self):
        return [self._results.pop(0) for _ in range(len(self._results))]

    def wait(self, job_ids):
        """A transfer is over by the time that it has been submitted."""

    def _transfer(self, job_id, from_tier, from_spec, to_tier, to_spec):
        started, copied_bytes = perf_counter(), 0
        read, written = (
            torch.tensor(list(spec.block_ids), dtype=torch.long) for spec in (from_spec, to_spec)
        )
        for layer in self._layers:
            blocks = layer[from_tier].index_select(0, read)
            layer[to_tier].index_copy_(0, written, blocks)
            copied_bytes += blocks.nbytes
        self._results.append(TransferResult(job_id, True, copied_bytes, perf_counter() - started))
        return True
