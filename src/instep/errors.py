"""The errors that instep words for its users, and the exit statuses that scripts depend on."""

EXIT_FAULT = 1
EXIT_BAD_INPUT = 2
EXIT_OUTPUT_LOST = 74
EXIT_STOPPED = 75


class InstepError(Exception):
    """A failure whose message says it all, so the command prints no traceback."""

    exit_status = EXIT_FAULT


class InputError(InstepError, ValueError):
    """The user's input is wrong. The message says what happened, where, and what to do."""

    exit_status = EXIT_BAD_INPUT


class StoppedError(InstepError):
    """A signal or a lost server stopped the run, which is saved and can be resumed."""

    exit_status = EXIT_STOPPED
