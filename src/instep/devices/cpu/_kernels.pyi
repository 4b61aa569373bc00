avx2_fp32: dict[str, int]
avx2_bf16: dict[str, int]
avx512_fp32: dict[str, int]
avx512_bf16: dict[str, int]
amx_bf16: dict[str, int]

def run(kernel: int, parallel: int, parts: int, /, *fields: float) -> None: ...
