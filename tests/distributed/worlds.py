"""The kinds of world that the tests run on."""

TRANSPORTS = {"shared memory": {}, "gloo": {"INSTEP_TRANSPORT": "gloo"}}
SIMULATED = {
    "sim": {},
    "sim with limits": {"INSTEP_SIM_LIMITS": "no_float64,no_int64_collectives,no_average_collective"},
    "sim with all limits": {"INSTEP_SIM_LIMITS": "all"},
}


def pool_for(ranks, size, kind):
    return ranks(size, "sim", SIMULATED[kind]) if kind in SIMULATED else ranks(size, "cpu", TRANSPORTS[kind])


def caught(call, *args, **keywords):
    """The exception that the call raises."""
    try:
        call(*args, **keywords)
    except (Exception, KeyboardInterrupt) as error:
        return error
    raise AssertionError(f"{call} raised nothing")
