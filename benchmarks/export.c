/* As a program, runs an exported model on inputs of ones, and prints the process's peak resident memory in KiB.
 * As a shared library, lets Python time the model without the cost of a ctypes call for each run. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

int run_repeatedly(model_context *context, const void *const *inputs, void *const *outputs, int run_count) {
    for (int run = 0; run < run_count; run++)
        if (model_run(context, inputs, outputs)) return 1;
    return 0;
}

int main(void) {
    const model_signature_info *signature = model_get_signature_info(0);
    const void *inputs[MODEL_INPUT_COUNT];
    void *outputs[MODEL_OUTPUT_COUNT];
    for (int index = 0; index < MODEL_INPUT_COUNT; index++) {
        size_t byte_count = signature->inputs[index].byte_count;
        inputs[index] = memset(malloc(byte_count), 1, byte_count);
    }
    for (int index = 0; index < MODEL_OUTPUT_COUNT; index++)
        outputs[index] = malloc(signature->outputs[index].byte_count);
    if (run_repeatedly(model_create(), inputs, outputs, 20)) return 1;

    char line[256];
    long kibibytes;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "VmHWM: %ld", &kibibytes) == 1) printf("%ld\n", kibibytes);
    return 0;
}
