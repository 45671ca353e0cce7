/* Counts the allocations of an exported model, and makes each one fail in turn. Link it with --wrap for each function.
 * The model has a float32 input of shape [?, 64], with a default of 8 rows, and an output of that shape. */
#include <assert.h>
#include <errno.h>
#include <string.h>

#include "model.h"

void *__real_malloc(size_t), *__real_calloc(size_t, size_t), __real_free(void *);
int __real_posix_memalign(void **, size_t, size_t);

static int allocation_count, live_count, failing_index = -1;

static int should_fail(void) {
    if (allocation_count++ == failing_index) return 1;
    live_count++;
    return 0;
}

void *__wrap_malloc(size_t size) { return should_fail() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return should_fail() ? NULL : __real_calloc(count, size); }

int __wrap_posix_memalign(void **result, size_t alignment, size_t size) {
    return should_fail() ? ENOMEM : __real_posix_memalign(result, alignment, size);
}

void __wrap_free(void *memory) {
    live_count -= memory != NULL;
    __real_free(memory);
}

static int run_in_place(model_context *context, int64_t row_count) {
    static float rows[4096][64];
    const void *inputs[] = {rows};
    void *outputs[] = {rows};
    int64_t shape[] = {row_count, 64};
    assert(model_set_input_shape(context, 0, 2, shape) == MODEL_NO_ERROR);
    return model_run(context, inputs, outputs);
}

int main(void) {
    model_context *context = NULL;
    for (failing_index = 0; !context; failing_index++) {
        assert(live_count == 0);
        allocation_count = 0;
        context = model_create();
    }
    assert(failing_index > 4);
    failing_index = -1;

    int count = allocation_count;
    for (int row_count = 8; row_count > 0; row_count--) assert(run_in_place(context, row_count) == MODEL_NO_ERROR);
    model_reset(context);
    assert(run_in_place(context, 8) == MODEL_NO_ERROR && allocation_count == count);

    for (int offset = 0; offset < 2; offset++) { /* the arena, then the staging buffer */
        failing_index = allocation_count + offset;
        assert(run_in_place(context, 4096) == MODEL_OUT_OF_MEMORY && strstr(model_get_error(context), "cannot allocate"));
        assert(run_in_place(context, 8) == MODEL_NO_ERROR);
    }
    assert(run_in_place(context, 4096) == MODEL_NO_ERROR);
    count = allocation_count;
    assert(run_in_place(context, 1) == MODEL_NO_ERROR && run_in_place(context, 4096) == MODEL_NO_ERROR);
    assert(allocation_count == count);

    model_destroy(context);
    assert(live_count == 0);
    return 0;
}
