"""Detect and draw the objects in a photo with an SSD model, using the function behind `nnjit run`."""

import argparse

from nnjit import tools


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photo")
    parser.add_argument("--labels", help="required if the model's metadata has no labels")
    parser.add_argument("--output", default="objects.png")
    arguments = parser.parse_args()

    options = tools.Options(task="boxes", labels=arguments.labels, threshold=0.5)
    prediction = tools.predict(arguments.model, arguments.photo, options)
    for box in prediction.findings.boxes:
        print(
            f"{box.score:.2f} {box.label}, from ({box.left:.2f}, {box.top:.2f}) to ({box.right:.2f}, {box.bottom:.2f})"
        )
    prediction.draw(arguments.output)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
