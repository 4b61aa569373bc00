"""The end of a process: one message for one cause, however many ranks there are, and the right exit status."""

import errno
import faulthandler
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from instep.console.messages import say
from instep.console.streams import OutputLostError
from instep.distributed.errors import LostRankError, MissingRankError, PeerDiedError, WorkFailedError
from instep.distributed.launch import environment
from instep.distributed.launch.supervisor import STACK_SIGNAL, STOP_SIGNALS, ExitCause, SupervisorLink
from instep.errors import EXIT_FAULT, EXIT_STOPPED, InputError, InstepError, StoppedError

_NO_ROOM = "Make room in the folders that the command writes to, which include INSTEP_CACHE and TMPDIR."
_ADVICE_BY_ERRNO = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), _NO_ROOM),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Change the permissions, or use another path."),
    **dict.fromkeys((errno.EIO, errno.ESTALE, errno.EPIPE), "Check the disk, mount or pipe behind it."),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Raise the limit on open files (ulimit -n)."),
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another file system.",
    errno.ENAMETOOLONG: "Use a shorter path.",
}
"""The failures that are the machine's and no bug, so that a traceback would help nobody."""

_link: SupervisorLink | None = None
rank_processes: list[tuple[str, int]] = []
"""Each rank's host and process id, after the rendezvous."""


class AlreadyReported(InstepError):
    """An error whose message another rank gives."""

    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status


def install() -> None:
    """Link to the supervisor, and make a stop signal interrupt at once: until training there is nothing to save."""
    global _link
    _link = SupervisorLink.inherited()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    faulthandler.register(STACK_SIGNAL)


def is_supervised() -> bool:
    return _link is not None


def accept_signals() -> None:
    """Unblock the signals that the supervisor starts its ranks with blocked."""
    environment.adopt_slurm()  # so that all that follows, and the message if a signal is waiting, knows its rank
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOP_SIGNALS, STACK_SIGNAL))


def report(error: BaseException) -> int:
    """Say why this process ends, and give its exit status."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    cause = _cause(error)
    if _link is not None:
        _link.send(cause)
        return cause.status
    # Under another launcher, ranks before the rendezvous all make the same mistake, and all are stopped alike.
    same_everywhere = cause.status == EXIT_STOPPED or (isinstance(error, InputError) and not rank_processes)
    has_one_log = environment.LAUNCHER in os.environ and isinstance(error, StoppedError)
    is_first = os.environ.get("RANK" if has_one_log else "LOCAL_RANK", "0") == "0"
    if not cause.text or (same_everywhere and not is_first):
        if "LOCAL_RANK" in os.environ:
            time.sleep(3)  # the launcher ends all ranks when one exits, so let the one that reports go first
        return cause.status
    say(cause.text)
    for rank in cause.stuck:
        if rank_processes and rank_processes[rank][0] == socket.gethostname():
            say(f"Rank {rank} is at:")
            with suppress(ProcessLookupError):
                os.kill(rank_processes[rank][1], STACK_SIGNAL)
            time.sleep(0.5)
    return cause.status


def _cause(error: BaseException) -> ExitCause:
    if isinstance(error, KeyboardInterrupt):
        return ExitCause(EXIT_STOPPED, "Stopped.")
    if isinstance(error, StoppedError):
        return ExitCause(EXIT_STOPPED, str(error))
    if isinstance(error, AlreadyReported):
        return ExitCause(error.exit_status, secondary=True)
    if isinstance(error, OutputLostError) and error.reader_has_gone:
        return ExitCause(error.exit_status)
    if isinstance(error, InstepError):
        stuck = list(error.ranks) if isinstance(error, MissingRankError) else []
        text = f"error: {error}{_host_hint(error)}"
        return ExitCause(error.exit_status, text, isinstance(error, PeerDiedError | WorkFailedError), stuck)
    if failure := _system_failure(error):
        return ExitCause(EXIT_FAULT, f"error: {failure}")
    heading = f"Rank {os.environ['RANK']} failed:\n" if "RANK" in os.environ else ""
    return ExitCause(EXIT_FAULT, heading + "".join(traceback.format_exception(error)).rstrip())


def _system_failure(error: BaseException | None) -> str | None:
    """The message for an error that is, or was raised from, a failure of the machine's files."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__
    if error is None:
        return None
    # tempfile finds its folder by trying to write in each, and gives ENOENT when all are full.
    advice = _NO_ROOM if "No usable temporary directory" in str(error) else _ADVICE_BY_ERRNO.get(error.errno or 0)
    if advice is None:
        return _system_failure(error.__cause__)
    return f"Could not read or write {error.filename or 'a file'}: {error.strerror}. {advice}"


def _host_hint(error: InstepError) -> str:
    """A sentence that names the hosts of lost ranks, in a job with several hosts."""
    if not isinstance(error, LostRankError) or not error.ranks or len({host for host, _ in rank_processes}) < 2:
        return ""
    hosts = sorted({rank_processes[rank][0] for rank in error.ranks})
    silent = isinstance(error, MissingRankError) and hosts != [socket.gethostname()]
    return f" That is on {', '.join(hosts[:8])}" + (", which may also be down or cut off." if silent else ".")


def exit_process(status: int) -> NoReturn:
    """Exit. After a fault, don't wait for threads and destructors, which may be waiting for a dead peer."""
    if status == 0:
        sys.exit(0)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OutputLostError):
            stream.flush()
    os._exit(status)
