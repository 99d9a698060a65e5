"""The TensorRT process that is started before the configs are read serves the job only if nothing has changed since."""

import pytest

from pipeline.core import system
from pipeline.trt import early_start
from pipeline.trt.cuda import devices


def start(monkeypatch):
    monkeypatch.setattr(system, "has_cuda_driver", lambda: True)
    monkeypatch.setattr(devices, "_other_sources", [])
    early_start.start()
    return early_start._started[0][0].start()


def test_the_early_process_describes_the_driver(monkeypatch):
    started = start(monkeypatch)
    monkeypatch.setattr(system, "has_cuda_driver", lambda: pytest.fail("this process looked for the driver itself"))
    child = early_start.take()
    assert child.start() is started
    assert isinstance(devices.find_driver(), devices.Driver)
    child.retire()


def test_it_is_not_used_after_the_visible_gpus_have_changed(monkeypatch):
    started = start(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    child = early_start.take()
    assert started.wait(10) and not devices._other_sources
    child.retire()
