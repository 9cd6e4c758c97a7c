"""Serves the requests of `peers.py`, pickled on standard input, in Nyxus's own environment."""

import pickle
import sys
from functools import partial
from importlib.metadata import version

import numpy as np
from nyxus import Nyxus


def serve_requests() -> None:
    jobs = []
    while sys.stdin.buffer.peek():
        match pickle.load(sys.stdin.buffer):
            case ("version",):
                response = version("nyxus")
            case ("load", features, thread_count, shape, *buffers):
                arrays = (
                    np.frombuffer(buffer, np.uint32).reshape(shape).copy() for buffer in buffers
                )
                engine = Nyxus(features, n_feature_calc_threads=thread_count)
                response = len(jobs)
                jobs.append(partial(engine.featurize, *arrays))
            case ("measure", job_index):
                response = len(jobs[job_index]())
        pickle.dump(response, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve_requests()
