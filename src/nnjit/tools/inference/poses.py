"""COCO's 17 keypoints of a person, as MoveNet and PoseNet output them."""

OUTPUT_SHAPE = (1, 1, 17, 3)
_PAIRED_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
KEYPOINT_NAMES = dict(enumerate(["nose", *(f"{side} {part}" for part in _PAIRED_PARTS for side in ("left", "right"))]))

_FACE = ((0, 1), (0, 2), (1, 3), (2, 4))
_ARMS = ((5, 7), (7, 9), (6, 8), (8, 10))
_TORSO = ((5, 6), (5, 11), (6, 12), (11, 12))
_LEGS = ((11, 13), (13, 15), (12, 14), (14, 16))
SKELETON = _FACE + _ARMS + _TORSO + _LEGS
