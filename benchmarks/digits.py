"""The reward of the `grpo` workload. It costs nothing and differs between replies, so every group has a gradient."""


def share(prompts: list, replies: list[str], rows: list) -> list[float]:
    return [sum(map(str.isdigit, reply)) / max(len(reply), 1) for reply in replies]
