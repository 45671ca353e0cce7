/* Classifies a drawn digit with the library that `nnjit export --name digits` writes for the demo's model. */
#include <stdio.h>

#include "digits.h"

static const char *const DRAWING[8] = {
    "   +#   ",
    "   #+   ",
    "  +#  + ",
    " +#  +# ",
    " ##++## ",
    " +####+ ",
    "    ##  ",
    "    #+  ",
};

int main(void) {
    int8_t image[DIGITS_INPUT_0_BYTES], scores[DIGITS_OUTPUT_0_BYTES];
    for (int index = 0; index < 64; index++) {
        char pixel = DRAWING[index / 8][index % 8];
        float ink = pixel == '#' ? 1.0f : pixel == '+' ? 0.5f : 0.0f;
        image[index] = (int8_t)((int)(ink / DIGITS_INPUT_0_SCALE + 0.5f) + DIGITS_INPUT_0_ZERO_POINT);
    }

    digits_context *context = digits_create();
    if (!context) {
        fputs(digits_is_supported() ? "out of memory\n" : "the library is for a newer processor\n", stderr);
        return 1;
    }
    const void *inputs[] = {image};
    void *outputs[] = {scores};
    int code = digits_run(context, inputs, outputs);
    if (code != DIGITS_NO_ERROR) fprintf(stderr, "%s\n", digits_get_error(context));
    digits_destroy(context);
    if (code != DIGITS_NO_ERROR) return 1;

    int best = 0;
    for (int digit = 1; digit < 10; digit++)
        if (scores[digit] > scores[best]) best = digit;
    float probability = (float)(scores[best] - DIGITS_OUTPUT_0_ZERO_POINT) * DIGITS_OUTPUT_0_SCALE;
    printf("the digit is %d, with probability %.2f\n", best, probability);
    return 0;
}
