import sys

import pytest
from threadpoolctl import threadpool_info

import tnsim
from tnsim.engine import blas_threads, device, parallel_map, resources, stop_if_asked


def test_gpu_without_one_is_an_error_and_auto_falls_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(device, "_gpu", device._gpu.__wrapped__)
    assert device.find_device("auto") is device.CPU
    with pytest.raises(tnsim.InputError, match="no working GPU"):
        device.find_device("gpu")


def test_settings_end_with_their_block():
    before = resources(), threadpool_info()
    with tnsim.using(memory="2 MB", threads=1), blas_threads(1):
        assert (resources().memory, resources().threads) == (2_000_000, 1)
    assert (resources(), threadpool_info()) == before


def test_workers_keep_order_and_see_the_callers_settings():
    with tnsim.using(memory="1 MiB", threads=2):
        assert parallel_map(lambda n: (n, resources().memory), range(9)) == [(n, 2**20) for n in range(9)]
    with tnsim.using(threads=2, stop=lambda: True), pytest.raises(tnsim.StoppedError):
        parallel_map(lambda _: stop_if_asked(), range(9))
