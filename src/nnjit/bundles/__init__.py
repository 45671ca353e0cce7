"""Files that hold models with their assets: LiteRT-LM's .litertlm, and MediaPipe's .task."""

from nnjit.bundles import litertlm
from nnjit.bundles.members import Bundle, MemberKind, is_model
from nnjit.support.errors import InputError
from nnjit.support.snapshot import Snapshot

__all__ = ["Bundle", "MemberKind", "open_bundle", "select_model"]


def open_bundle(snapshot: Snapshot) -> Bundle | None:
    """Return None if the file is not a bundle. A .tflite model with an appended ZIP archive is not one."""
    if is_model(snapshot.data):
        return None
    if snapshot.data[: len(litertlm.MAGIC)] == litertlm.MAGIC:
        return Bundle(litertlm.read_members(snapshot))
    from nnjit.bundles import task  # importing zipfile takes longer than loading a small model

    return Bundle(task.read_members(snapshot)) if task.is_archive(snapshot) else None


def select_model(snapshot: Snapshot, member: str | None) -> Snapshot:
    """Return the bundle's only model, the model named `member`, or the file itself if it is not a bundle."""
    if bundle := open_bundle(snapshot):
        return bundle.read_model(member)
    if member is not None:
        raise InputError(f"member is {member!r}, but the model is not a .litertlm or .task bundle")
    return snapshot
