"""The package's version, which all ranks of a job must share."""

VERSION = "0.1.0"


def describe_mismatch(other: str, its_version: str, this: str) -> str:
    """The message for two parts of a job whose versions differ."""
    return (
        f"{other} has ucomm {its_version}, but {this} has ucomm {VERSION}; "
        "install the same version everywhere"
    )
