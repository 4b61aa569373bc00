"""Environments for the programs that instep is compared with. None of them is a dependency."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

PEERS = Path(__file__).resolve().parent.parent / ".peers"
TRL = ("trl==1.20.0", "peft==0.22.0")
# Later releases have no PPO.
TRL_WITH_PPO = ("trl==0.24.0", "transformers==4.57.6")


def peer_python(name: str, *requirements: str) -> Path:
    """The interpreter of an environment with this one's torch and the requirements, made on first use."""
    folder = PEERS / name
    python, record = folder / "bin" / "python", folder / "requirements.txt"
    torch = f"torch=={version('torch').split('+')[0]}"
    wanted = "\n".join([torch, *requirements])
    if not record.is_file() or record.read_text() != wanted:
        print(f"Installing {', '.join(requirements)} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([torch], [torch, *requirements]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        record.write_text(wanted)
    return python
