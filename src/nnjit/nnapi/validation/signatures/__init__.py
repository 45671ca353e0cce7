"""The signature of every operation."""

from nnjit.nnapi.enums import OperationType
from nnjit.nnapi.validation.signature import Signature
from nnjit.nnapi.validation.signatures import arithmetic, detection, layers, movement, recurrent

SIGNATURES: dict[OperationType, Signature] = {
    OperationType[name]: signature
    for family in (arithmetic, detection, layers, movement, recurrent)
    for names, signature in family.SIGNATURES.items()
    for name in names.split()
}
