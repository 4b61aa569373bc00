LANES: int  # floats in this processor's widest vector; 0 if the kernels can't run on it

_Team = tuple[int, int, int]  # lanes, threads, and the address of GOMP_parallel
_Heads = tuple[int, int, int]  # the address, and the strides in floats between heads and between rows

def linear(team: _Team, out: int, x: int, weight: int, bias: int, rows: int, columns: int, depth: int, /) -> None: ...
def rms_norm(lanes: int, out: int, x: int, weight: int, rows: int, width: int, epsilon: float, /) -> None: ...
def rotate(lanes: int, out: int, x: _Heads, cosines: int, sines: int, heads: int, rows: int, width: int, /) -> None: ...
def attend(
    team: _Team,
    out: int,
    query: _Heads,
    key: _Heads,
    value: _Heads,
    keys: int,
    values: int,
    places: int,
    scores: int,
    score_stride: int,
    rows: int,
    heads: int,
    group: int,
    width: int,
    length: int,
    window: int,
    scale: float,
    soft_cap: float,
    /,
) -> None: ...
