"""The upload of an export to the Hugging Face Hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from instep.errors import InputError, InstepError
from instep.text import describe_error


class Repository:
    """A model repository to push to. Making one changes nothing there, and refuses what would fail or be seen."""

    def __init__(self, name: str, *, public: bool) -> None:
        self._api, self._public = HfApi(), public
        if get_token() is None:
            raise InputError("--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        with _hub_errors(InputError, f"Can't push to {name!r}, so nothing was exported"):
            validate_repo_id(name)
            user = self._api.whoami()["name"]
            self._name = name if "/" in name else f"{user}/{name}"
            self._refuse_other_visibility()

    def push(self, files: Mapping[str, Path], message: str) -> str:
        """Upload the files, by their names there, in one commit. Gives the repository's address."""
        with _hub_errors(InstepError, f"The export is written, but the push to {self._name} failed"):
            address = self._api.create_repo(self._name, private=not self._public, exist_ok=True)
            self._refuse_other_visibility()  # It may have been made while the export was written.
            additions = [CommitOperationAdd(name, path) for name, path in files.items()]
            self._api.create_commit(self._name, additions, commit_message=message)
        return str(address)

    def _refuse_other_visibility(self) -> None:
        try:
            is_private = self._api.model_info(self._name).private
        except RepositoryNotFoundError:
            return
        if not is_private and not self._public:
            raise InputError(f"{self._name} is public. Add --public to push there all the same, or name another.")
        if is_private and self._public:
            raise InputError(f"{self._name} is private, which instep does not change. Leave --public out.")


@contextmanager
def _hub_errors(kind: type[InstepError], outcome: str) -> Iterator[None]:
    try:
        yield
    except InstepError:
        raise
    except Exception as error:  # huggingface_hub lets those of its HTTP library through
        raise kind(f"{outcome}: {describe_error(error)}") from error
