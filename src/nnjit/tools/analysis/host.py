"""What the compiler knows about this machine's processor."""

from nnjit.dispatch.host import select_host_target


def get_instruction_set_name() -> str:
    return select_host_target().isa


def measure_peak_gmacs_per_second(operand_type: str) -> float:
    """Measure one core's peak multiply-accumulate rate for `operand_type`: "8-bit" or a dtype's name."""
    from nnjit.compiler.cpu.peak import measure_peak_rate  # it imports LLVM

    return measure_peak_rate(select_host_target(), operand_type) / 1e9
