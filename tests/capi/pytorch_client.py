"""PyTorch's own NNAPI client, unchanged, on libneuralnetworks.so. `make test-pytorch` runs it."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.backends._nnapi.prepare import convert_model_to_nnapi


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU()),
        nn.MaxPool2d(2),
        *(nn.Conv2d(16, 32, 1), nn.ReLU()),
        nn.AdaptiveAvgPool2d((1, 1)),
    ).eval()


def apply_layout(images, channels_last):
    if channels_last:
        images = images.contiguous(memory_format=torch.channels_last)
        images.nnapi_nhwc = True
    return images


def run_with_nnapi_and_pytorch(model, images):
    with torch.no_grad():
        return convert_model_to_nnapi(torch.jit.trace(model, images), images)(images), model(images)


@pytest.mark.parametrize("channels_last", [False, True])
def test_float_network(channels_last):
    model = nn.Sequential(build_network(), nn.Flatten(), nn.Linear(32, 10)).eval()
    torch.testing.assert_close(
        *run_with_nnapi_and_pytorch(model, apply_layout(torch.rand(1, 3, 32, 32), channels_last))
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_quantized_network(channels_last):
    torch.backends.quantized.engine = "qnnpack"
    fused = quantization.fuse_modules(build_network(), [["0", "1"], ["2", "3"], ["5", "6"]])
    model = nn.Sequential(quantization.QuantStub(), fused).eval()
    model.qconfig = quantization.get_default_qconfig("qnnpack")
    images = torch.rand(1, 3, 32, 32)
    quantization.prepare(model, inplace=True)(images)
    quantize, layers = quantization.convert(model)

    actual, expected = run_with_nnapi_and_pytorch(layers, apply_layout(quantize(images), channels_last))
    assert len(expected.int_repr().unique()) > 8
    # PyTorch rounds in float and NNAPI in fixed point, so the results may differ by 1.
    torch.testing.assert_close(actual.int_repr().int(), expected.int_repr().int(), rtol=0, atol=1)
