"""Train the model of `nnjit demo` on scikit-learn's digits, quantise it to int8, and write it into the package.

Run it from the project's root, with the `test` extra installed:  PYTHONPATH=tests python scripts/train_demo.py
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from support.writer import Constant, Input, Output, operator, write_model

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "src" / "nnjit" / "tools" / "demo_data"
MAX_PIXEL_VALUE = 16
EPOCH_COUNT = 60
BATCH_SIZE = 32
LEARNING_RATE = 4e-3


@dataclass
class Convolution:
    """An unpadded convolution over NHWC images. One whose filter covers its input is a dense layer."""

    weights: np.ndarray  # output channel, height, width, input channel
    bias: np.ndarray
    relu: bool

    def extract_patches(self, images):
        return sliding_window_view(images, self.weights.shape[1:3], axis=(1, 2)).transpose(0, 1, 2, 4, 5, 3)

    def forward(self, images):
        sums = np.tensordot(self.extract_patches(images), self.weights, axes=([3, 4, 5], [1, 2, 3])) + self.bias
        return np.maximum(sums, 0) if self.relu else sums

    def backward(self, images, result, gradient):
        """Return the loss's gradients for the input, the weights and the bias, given the result's `gradient`."""
        if self.relu:
            gradient = gradient * (result > 0)
        _, height, width, _ = result.shape
        input_gradient = np.zeros_like(images)
        for row, column in np.ndindex(self.weights.shape[1:3]):
            input_gradient[:, row : row + height, column : column + width] += gradient @ self.weights[:, row, column]
        weights_gradient = np.tensordot(gradient, self.extract_patches(images), axes=([0, 1, 2], [0, 1, 2]))
        return input_gradient, weights_gradient, gradient.sum(axis=(0, 1, 2))


def create_layer(generator, shape, relu):
    weights = generator.normal(scale=np.sqrt(2 / np.prod(shape[1:])), size=shape)
    return Convolution(weights, np.zeros(shape[0]), relu)


def compute_activations(layers, images):
    """Return the input, followed by each layer's output."""
    values = [images]
    for layer in layers:
        values.append(layer.forward(values[-1]))
    return values


def compute_gradients(layers, images, labels):
    """Return the gradient of the mean cross-entropy, for each layer's weights and then its bias."""
    values = compute_activations(layers, images)
    exponentials = np.exp(values[-1] - values[-1].max(axis=-1, keepdims=True))
    gradient = (exponentials / exponentials.sum(axis=-1, keepdims=True) - np.eye(10)[labels, None, None]) / len(labels)
    gradients = []
    for index in reversed(range(len(layers))):
        gradient, weights_gradient, bias_gradient = layers[index].backward(values[index], values[index + 1], gradient)
        gradients = [weights_gradient, bias_gradient, *gradients]
    return gradients


def train(images, labels):
    """Train with Adam and linear learning rate decay, on inputs augmented with Gaussian noise."""
    generator = np.random.default_rng(0)
    layers = [
        create_layer(generator, (16, 3, 3, 1), relu=True),
        create_layer(generator, (32, 3, 3, 16), relu=True),
        create_layer(generator, (10, 4, 4, 32), relu=False),
    ]
    parameters = [array for layer in layers for array in (layer.weights, layer.bias)]
    first_moments = [np.zeros_like(array) for array in parameters]
    second_moments = [np.zeros_like(array) for array in parameters]
    for epoch in range(EPOCH_COUNT):
        learning_rate = LEARNING_RATE * (1 - epoch / EPOCH_COUNT)
        for batch in np.array_split(generator.permutation(len(labels)), len(labels) // BATCH_SIZE):
            noisy = images[batch] + generator.normal(scale=0.15, size=images[batch].shape)
            gradients = compute_gradients(layers, noisy, labels[batch])
            for array, first_moment, second_moment, gradient in zip(
                parameters, first_moments, second_moments, gradients, strict=True
            ):
                first_moment += 0.1 * (gradient - first_moment)
                second_moment += 0.01 * (gradient**2 - second_moment)
                array -= learning_rate * first_moment / (np.sqrt(second_moment) + 1e-8)
    return layers


def choose_int8_quantization(values):
    """Return the scale and zero point whose range is the smallest that contains `values` and zero."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    scale = (high - low) / 255
    return {"scale": scale, "zero_point": round(-128 - low / scale)}


def build_quantized_layer(name, layer, source, calibration):
    scales = np.abs(layer.weights).max(axis=(1, 2, 3)) / 127
    weights = np.rint(layer.weights / scales[:, None, None, None]).astype(np.int8)
    bias = np.rint(layer.bias / (scales * source.scale)).astype(np.int32)
    _, *size = calibration.shape
    return operator(
        "CONV_2D",
        [
            source,
            Constant(weights, scale=scales, name=f"{name}/weights"),
            Constant(bias, scale=scales * source.scale, name=f"{name}/bias"),
        ],
        Output("int8", (1, *size), signature=(-1, *size), name=name, **choose_int8_quantization(calibration)),
        padding="VALID",
        stride_w=1,
        stride_h=1,
        fused_activation_function="RELU" if layer.relu else "NONE",
    )


def build_quantized_model(layers, images):
    """Return a .tflite model with per-channel weights, with activation ranges calibrated on `images`."""
    results = compute_activations(layers, images)[1:]
    image = Input(
        np.zeros((1, 8, 8, 1), np.int8), signature=(-1, 8, 8, 1), name="image", **choose_int8_quantization(images)
    )
    value = image
    for number, (layer, result) in enumerate(zip(layers, results, strict=True), start=1):
        value = build_quantized_layer(f"conv{number}", layer, value, result)
    logits_type = {"type": "int8", "shape": (1, 10), "signature": (-1, 10)}
    logits = operator(
        "RESHAPE", [value, [-1, 10]], Output(**logits_type, name="logits", **choose_int8_quantization(results[-1]))
    )
    scores = operator(
        "SOFTMAX", [logits], Output(**logits_type, name="scores", scale=1 / 256, zero_point=-128), beta=1.0
    )
    return write_model([image], [scores])


def main():
    data = load_digits()
    pixels = data.images[..., None].astype(np.uint8)
    pixels, test_pixels, labels, test_labels = train_test_split(
        pixels, data.target.astype(np.uint8), test_size=0.2, stratify=data.target, random_state=0
    )
    layers = train(pixels / MAX_PIXEL_VALUE, labels)
    predictions = compute_activations(layers, test_pixels / MAX_PIXEL_VALUE)[-1].argmax(axis=-1).ravel()
    print(f"float accuracy on {len(predictions)} test images: {np.mean(predictions == test_labels):.1%}")
    (OUTPUT_DIRECTORY / "digits_int8.tflite").write_bytes(build_quantized_model(layers, pixels / MAX_PIXEL_VALUE))
    test_images = (test_pixels / MAX_PIXEL_VALUE).astype(np.float32)
    np.savez_compressed(OUTPUT_DIRECTORY / "unseen_digits.npz", images=test_images, digits=test_labels)


if __name__ == "__main__":
    main()
