import pytest

from instep.devices.peaks import peak_flops


@pytest.mark.parametrize(
    ("chip", "precision", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 80GB HBM3", "fp32", 67),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA H200", "fp16", 989),
        ("NVIDIA H20", "bf16", 148),
        ("NVIDIA A100-SXM4-80GB", "bf16", 312),
        ("NVIDIA A10", "bf16", 125),
        ("NVIDIA L4", "bf16", 121),
        ("NVIDIA L40S", "bf16", 362),
        ("AMD Instinct MI300X", "bf16", 1307),
    ],
)
def test_a_card_is_known_by_the_name_that_its_driver_gives(chip, precision, teraflops):
    assert peak_flops(chip, precision) == teraflops * 1e12


@pytest.mark.parametrize(
    "chip", ["NVIDIA A100-SXM4-40GB MIG 3g.20gb", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA RTX A1000", "Apple M3"]
)
def test_a_slice_or_a_namesake_has_no_peak(chip):
    assert peak_flops(chip, "bf16") is None
