"""Whatever differs between accelerators belongs in devices/."""

import re
from pathlib import Path

import pytest

import instep

PACKAGE = Path(instep.__file__).parent
_WORDS = (
    "cuda cudnn cublas nccl nvidia tf32 rocm rccl hip amd xpu xccl intel hpu hccl habana gaudi npu ascend huawei "
    "mlu cncl cambricon musa mccl mthreads mps apple kunlun xmlir bkcl xla tpu"
)
# Underscores and changes of case separate words, as in torch_npu and isCuda.
_WORD = re.compile(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*")


def vendors_in(text):
    return sorted({word.lower() for word in _WORD.findall(text)} & set(_WORDS.split()))


def test_no_package_outside_devices_names_a_vendor():
    sources = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyi", ".c", ".h", ".cpp")]
    outside = [path for path in sources if PACKAGE / "devices" not in path.parents]
    assert len(outside) > 20
    found = {
        f"{path.relative_to(PACKAGE)}:{number}": names
        for path in outside
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if (names := vendors_in(line))
    }
    assert found == {}


@pytest.mark.parametrize(
    "line", ["x.cuda()", "import torch_npu", "# as on Gaudi2 or Gaudi", "ProcessGroupNCCL", "isHip"]
)
def test_the_search_finds_names_in_any_spelling(line):
    assert vendors_in(line)


def test_the_search_ignores_words_that_only_contain_one():
    assert vendors_in("the input of this chip dumps in ascending order") == []
