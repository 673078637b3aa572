"""Four gloo processes that run test functions on request."""

import functools
import multiprocessing
import os
import runpy
import socket
import traceback
import warnings

RANKS = 4


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def job_env(rank, size, port):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
    }


def serve(rank, port, pipe):
    os.environ.update(job_env(rank, RANKS, port), HP_TIMEOUT="120")
    from tests import conftest

    warnings.filterwarnings("error", "hp.(jit|pipeline) runs")  # as pyproject.toml has it
    load = functools.cache(runpy.run_path)
    for path, name, arguments in iter(pipe.recv, None):
        try:
            conftest.seed()
            load(path)[name](**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Pool:
    def __init__(self):
        self.workers = []

    def start(self):
        context, port = multiprocessing.get_context("spawn"), free_port()
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, port, theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def run(self, path, name, arguments):
        if not self.workers:
            self.start()
        waiting = [pipe for _, pipe in self.workers]
        for pipe in waiting:
            pipe.send((path, name, arguments))
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, timeout=300)
                assert ready, "the ranks hang"
                for pipe in ready:
                    failure = pipe.recv()
                    assert failure is None, failure
                    waiting.remove(pipe)
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
