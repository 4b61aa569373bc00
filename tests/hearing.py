"""Notices, in processes that pytest's own log capture does not reach."""

import logging
from contextlib import contextmanager


@contextmanager
def notices():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("instep").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("instep").removeHandler(handler)
