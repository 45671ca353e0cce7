"""The `ANeuralNetworks_` and `ANeuralNetworksDevice_` functions."""

from importlib.metadata import version
from typing import Any

from nnjit.capi.boundary import (
    NewHandle,
    Pointer,
    create_c_string,
    create_handle,
    export_status_function,
    export_value_function,
    get_last_error,
    resolve_handles,
)
from nnjit.capi.enums import DeviceTypeCode, FeatureLevelCode
from nnjit.capi.errors import BadDataError
from nnjit.nnapi import DEVICES, Device
from nnjit.support import limits
from nnjit.support.deadlines import DEFAULT_LOOP_TIMEOUT

_NANOSECONDS_PER_SECOND = 10**9
_DEVICE_HANDLES = [create_handle(device) for device in DEVICES]
_DEVICE_NAMES = {device: create_c_string(device.name) for device in DEVICES}
_VERSION = create_c_string(version("nnjit"))


def convert_to_seconds(nanoseconds: int) -> float:
    return nanoseconds / _NANOSECONDS_PER_SECOND


def convert_timeout(nanoseconds: int) -> float | None:
    """Return seconds, or None for 0, which in NNAPI means no timeout."""
    return convert_to_seconds(nanoseconds) if nanoseconds else None


def resolve_devices(handles: Any, count: int) -> list[Device]:
    devices = resolve_handles(handles, count, Device, "devices")
    if not devices or len(set(devices)) < len(devices):
        raise BadDataError(f"devices must be non-empty and distinct, not {[device.name for device in devices]}")
    return devices


def _get_feature_level_code(device: Device) -> int:
    return FeatureLevelCode[f"FEATURE_LEVEL_{device.feature_level}"]


export_value_function("nnjit_last_error")(get_last_error)


@export_value_function("ANeuralNetworks_getRuntimeFeatureLevel")
def get_runtime_feature_level() -> int:
    return max(_get_feature_level_code(device) for device in DEVICES)


@export_value_function("ANeuralNetworks_getDefaultLoopTimeout")
def get_default_loop_timeout() -> int:
    return round(DEFAULT_LOOP_TIMEOUT * _NANOSECONDS_PER_SECOND)


@export_value_function("ANeuralNetworks_getMaximumLoopTimeout")
def get_maximum_loop_timeout() -> int:
    return limits.LOOP_SECONDS.value * _NANOSECONDS_PER_SECOND


@export_status_function("ANeuralNetworks_getDeviceCount")
def get_device_count(count: Pointer) -> None:
    count[0] = len(DEVICES)


@export_status_function("ANeuralNetworks_getDevice")
def get_device(index: int, device: NewHandle) -> None:
    if index >= len(DEVICES):
        raise BadDataError(f"device index {index} is out of range [0, {len(DEVICES)})")
    device[0] = _DEVICE_HANDLES[index]


@export_status_function("ANeuralNetworksDevice_getName")
def get_device_name(device: Device, name: Pointer) -> None:
    name[0] = _DEVICE_NAMES[device]


@export_status_function("ANeuralNetworksDevice_getType")
def get_device_type(device: Device, type: Pointer) -> None:
    type[0] = DeviceTypeCode.DEVICE_CPU


@export_status_function("ANeuralNetworksDevice_getVersion")
def get_device_version(device: Device, version: Pointer) -> None:
    version[0] = _VERSION


@export_status_function("ANeuralNetworksDevice_getFeatureLevel")
def get_device_feature_level(device: Device, level: Pointer) -> None:
    level[0] = _get_feature_level_code(device)


@export_status_function("ANeuralNetworksDevice_wait")
def wait_for_device(device: Device) -> None:
    """Return immediately: the CPU is always available."""
