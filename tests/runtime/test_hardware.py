"""GPU identification through a fake CUDA driver library."""

import pytest

from edgeadapt_runtime.utils import hardware


class FakeDriver:
    """The driver API of a Jetson Orin Nano. Output arguments arrive as `ctypes.byref` objects."""

    def cuDeviceGet(self, device, ordinal):
        return 0

    def cuDeviceGetName(self, name, length, device):
        name.value = b"Orin"
        return 0

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = {16: 8, 75: 8, 76: 7}[attribute]
        return 0

    def cuDriverGetVersion(self, version):
        version._obj.value = 12060
        return 0


@pytest.mark.parametrize(
    ("driver", "expected"),
    [(FakeDriver(), ("Orin (sm 8.7)", "Orin (sm 8.7), 8 SMs", (12, 6))), (None, (None,) * 3)],
)
def test_gpu_queries_read_driver(driver, expected, monkeypatch):
    monkeypatch.setattr(hardware, "_load_cuda_driver", lambda: driver)
    monkeypatch.setattr(hardware, "get_gpu_description", hardware.get_gpu_description.__wrapped__)
    actual = (
        hardware.get_gpu_description(),
        hardware.get_gpu_fingerprint(),
        hardware.get_cuda_driver_version(),
    )
    assert actual == expected
