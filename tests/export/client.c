/* Runs an exported model on each request from stdin, and writes its outputs to stdout.
 * An input is its byte count, its sizes and its data. An output also has its rank, after the byte count. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

/* Android's allocator sets the top byte of a pointer, which AArch64 ignores. Such an address is a negative int64. */
#ifdef __aarch64__
#define TAG(pointer) ((void *)((uintptr_t)(pointer) | (uintptr_t)0xB4 << 56))
#else
#define TAG(pointer) (pointer)
#endif

static model_context *context;

static void check(int code) {
    if (code == MODEL_NO_ERROR) return;
    fprintf(stderr, "error %d: %s\n", code, model_get_error(context));
    exit(1);
}

static void read_or_exit(void *data, size_t byte_count) {
    if (fread(data, 1, byte_count, stdin) != byte_count) exit(0);
}

int main(void) {
    const model_signature_info *signature = model_get_signature_info(0);
    context = model_create();
    if (!context) {
        fprintf(stderr, "model_create failed, and model_is_supported returns %d\n", model_is_supported());
        return 1;
    }
    for (;;) {
        void *inputs[64], *outputs[64], *tagged_outputs[64];
        const void *tagged_inputs[64];
        model_output output;
        for (int index = 0; index < signature->input_count; index++) {
            int64_t header[1 + MODEL_MAX_RANK];
            read_or_exit(header, sizeof *header * (1 + signature->inputs[index].rank));
            read_or_exit(inputs[index] = malloc(header[0]), header[0]);
            tagged_inputs[index] = TAG(inputs[index]);
            check(model_set_input_shape(context, index, signature->inputs[index].rank, header + 1));
        }
        for (int index = 0; index < signature->output_count; index++) {
            int is_known = model_get_output(context, index, &output) == MODEL_NO_ERROR && !output.data;
            outputs[index] = is_known ? malloc(output.byte_count) : NULL;
            tagged_outputs[index] = is_known ? TAG(outputs[index]) : NULL;
        }
        check(model_run(context, tagged_inputs, tagged_outputs));
        for (int index = 0; index < signature->output_count; index++) {
            check(model_get_output(context, index, &output));
            fwrite(&output.byte_count, sizeof(int64_t), 1, stdout);
            fwrite(&output.rank, sizeof(int64_t), 1, stdout);
            fwrite(output.shape, sizeof(int64_t), output.rank, stdout);
            fwrite(outputs[index] ? outputs[index] : output.data, 1, output.byte_count, stdout);
            free(outputs[index]);
        }
        for (int index = 0; index < signature->input_count; index++) free(inputs[index]);
    }
}
