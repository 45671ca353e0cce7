"""Draws boxes, points, masks and captions on the input image."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nnjit.tools.inference.decoded_outputs import Box, DecodedOutputs, Point
from nnjit.tools.io.images import composite_on_white

PALETTE = np.array(
    [(230, 159, 0), (86, 180, 233), (0, 200, 140), (240, 228, 66), (255, 120, 60), (224, 141, 197), (170, 160, 255)],
    np.uint8,
)
_POINT_COLOR_INDEX, _SKELETON_COLOR_INDEX = 2, 3
_MASK_OPACITY = 140
_MAX_LARGE_POINTS = 50
_MAX_CAPTION_LENGTH = 80


def annotate_image(image: Image.Image, decoded: DecodedOutputs) -> Image.Image:
    annotated = composite_on_white(image).copy()
    if decoded.mask is not None:
        opacity = np.where(decoded.mask != 0, _MASK_OPACITY, 0).astype(np.uint8)
        # Pillow premultiplies RGBA by alpha to resize it, so the background class's colour leaves no fringe.
        overlay = Image.fromarray(np.dstack([PALETTE[decoded.mask % len(PALETTE)], opacity])).resize(annotated.size)
        annotated.paste(overlay, mask=overlay)
    canvas = _Canvas(annotated)
    for box in reversed(decoded.boxes or []):
        canvas.draw_box(box)
    points = {point.index: point for point in decoded.points or [] if 0 <= point.x <= 1 and 0 <= point.y <= 1}
    for start, end in decoded.skeleton:
        if start in points and end in points:
            canvas.draw_line(points[start], points[end])
    for point in points.values():
        canvas.draw_point(point, is_small=len(points) > _MAX_LARGE_POINTS)
    captions = [(result.index, f"{result.label} {result.score:.2f}") for result in decoded.classes or []]
    captions += [(region.index, region.label) for region in decoded.regions or [] if region.index]
    top = 0.0
    for class_index, text in captions[: len(PALETTE)]:
        top = canvas.draw_caption(0, top, text, class_index)
    return annotated


class _Canvas:
    def __init__(self, image: Image.Image) -> None:
        self._draw, (self._width, self._height) = ImageDraw.Draw(image), image.size
        self._stroke = max(2, max(image.size) // 250)
        self._font = ImageFont.load_default(7 * self._stroke)

    def draw_box(self, box: Box) -> None:
        left, right = sorted(np.clip([box.left, box.right], 0, 1) * (self._width - 1))
        top, bottom = sorted(np.clip([box.top, box.bottom], 0, 1) * (self._height - 1))
        self._draw.rectangle((left, top, right, bottom), outline=_get_color(box.index), width=self._stroke)
        self.draw_caption(left, top, f"{box.label} {box.score:.2f}", box.index)

    def draw_point(self, point: Point, is_small: bool) -> None:
        radius, outline = (0.75 * self._stroke, None) if is_small else (2 * self._stroke, "black")
        self._draw.circle(self._to_pixels(point), radius, fill=_get_color(_POINT_COLOR_INDEX), outline=outline)

    def draw_line(self, start: Point, end: Point) -> None:
        self._draw.line([self._to_pixels(start), self._to_pixels(end)], _get_color(_SKELETON_COLOR_INDEX), self._stroke)

    def draw_caption(self, left: float, top: float, text: str, class_index: int) -> float:
        """Return the y coordinate of the caption's lower edge."""
        origin, text = (left + self._stroke, top + self._stroke), text[:_MAX_CAPTION_LENGTH]
        _, _, right, bottom = self._draw.textbbox(origin, text, self._font)
        self._draw.rectangle((left, top, right + self._stroke, bottom + self._stroke), fill=_get_color(class_index))
        self._draw.text(origin, text, "black", self._font)
        return bottom + self._stroke

    def _to_pixels(self, point: Point) -> tuple[float, float]:
        return point.x * self._width, point.y * self._height


def _get_color(index: int) -> tuple[int, ...]:
    return tuple(PALETTE[index % len(PALETTE)].tolist())
