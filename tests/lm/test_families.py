"""A representative part of `make families`, against the table that it wrote."""

import pytest

import instep
from tests.families import FAMILIES, check, read_table


def test_the_table_has_every_family():
    assert list(read_table()) == list(FAMILIES)


@pytest.mark.parametrize("family", ["Qwen3.5-MoE", "Nemotron-H", "gpt-oss", "Gemma 4"])
def test_a_family_does_what_the_table_says(family, tmp_path):
    expected = read_table()[family]
    with instep.start("cpu") as world:
        found = check(world, family, tmp_path)
        if not world.accelerator.layer_kernels().fuses:
            del found["fused layers"], expected["fused layers"]
    assert found == expected
