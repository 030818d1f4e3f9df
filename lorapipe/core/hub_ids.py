"""Whether a name can be that of a repository on the Hugging Face Hub."""


def is_hub_id(name: str) -> bool:
    # This import takes 0.1 s, and reads the variables that `set_up_logging` sets.
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
