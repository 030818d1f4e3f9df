"""Uploading an export to the Hugging Face Hub."""

import logging
from pathlib import Path

from huggingface_hub import HfApi, get_token

from lorapipe.config.schema.saving import Hub
from lorapipe.errors import LorapipeError
from lorapipe.saver.exports import read_export

logger = logging.getLogger(__name__)

# Left over from an earlier upload in another form, these would be loaded in place of the new weights.
STALE_WEIGHTS = ["model.safetensors*", "model-*-of-*.safetensors", "adapter_model.safetensors", "adapter_config.json"]


def warn_if_logged_out(hub: Hub) -> None:
    if get_token() is None:
        logger.warning(f"The upload to {hub.repo_id} will need a token. Run `hf auth login` before the run ends.")


def upload(folder: Path, hub: Hub) -> None:
    """Upload the export's own files in one commit."""
    record = read_export(folder)
    assert record
    api = HfApi()
    try:
        repo_id = api.create_repo(hub.repo_id, private=hub.private, exist_ok=True).repo_id
        if hub.private and not api.repo_info(repo_id).private:
            raise LorapipeError("the repository exists and is public. Make it private, or set hub.private = false")
        if hub.revision:
            api.create_branch(repo_id, branch=hub.revision, exist_ok=True)
        api.upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            revision=hub.revision,
            allow_patterns=record.files,
            delete_patterns=STALE_WEIGHTS,
            commit_message=f"Upload step {record.position.step} with lorapipe",
        )
    except Exception as error:
        # The Hub's client, its HTTP library and its transfer library share no base class of errors.
        raise LorapipeError(
            f"The upload to {hub.repo_id} failed: {str(error).strip().rstrip('.')}.\nThe export is whole in {folder}. "
            "To try again, add --resume_from_checkpoint."
        ) from error
    logger.info(f"Uploaded {folder} to {repo_id}.")
