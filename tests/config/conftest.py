from tests.sft_command import settings, sft

__all__ = ["settings", "sft"]
