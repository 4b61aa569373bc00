"""Notices: what the user should know although nothing failed, such as a slower fallback, dropped data or a retry."""

import logging

logger = logging.getLogger("instep")


def notice(message: str) -> None:
    """Report through the `instep` logger. The command shows a message once, however many ranks give it."""
    logger.warning("%s", message)
