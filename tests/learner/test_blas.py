import numpy as np  # noqa: F401  # loads the library to be limited
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from peer.base import process


def threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def _two_threads():
    with threadpool_limits(2, "blas"):
        if threads() != {2}:
            pytest.skip("this BLAS has no threads to limit")
        yield


def test_purchases_that_overlap_leave_the_threads_as_they_were(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    first, second = process.one_blas_thread(), process.one_blas_thread()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert threads() == {1}
    assert threads() == {2}


def test_the_users_own_number_stands(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    with process.one_blas_thread():
        assert threads() == {2}
