"""Fresh processes that are kept for several tests, since importing the libraries takes seconds."""

import multiprocessing
import os


def worker(environment):
    """A pool of one process, with `environment` set before it imports any library. Leaving its `with` block ends it."""
    return multiprocessing.get_context("spawn").Pool(1, _set, ({"OMP_NUM_THREADS": "1", **environment},))


def _set(environment):
    os.environ.update(environment)
