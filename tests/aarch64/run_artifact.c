// Runs an artifact whose parts are files in the working directory, and writes the outputs there.
// Arguments: the counts of segments, inputs and threads, and for each output a digit that is 1 if the plan owns it.
// The exit status is that of the run.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

void *nnjit_create_pool(int64_t thread_count);
void *nnjit_create_context(void *plan, void *code, void **segments, void *pool);
int64_t nnjit_set_input(void *context, int64_t index, void *data, int64_t rank, int64_t *sizes);
int64_t nnjit_prepare(void *context);
int64_t nnjit_get_output_shape(void *context, int64_t index, int64_t *sizes);
int64_t nnjit_set_output(void *context, int64_t index, void *data);
int64_t nnjit_run_with_timeout(void *context, int64_t nanoseconds);

enum { PAGE = 4096, MAX_RANK = 64, IO_ERROR = 100 };

static int open_file(const char *prefix, int index, int flags) {
    char name[32];
    snprintf(name, sizeof name, "%s%d", prefix, index);
    return open(name, flags, 0600);
}

// The memory ends at an inaccessible page.
static char *allocate_guarded(size_t nbytes) {
    size_t capacity = (nbytes + PAGE - 1) / PAGE * PAGE;
    char *memory = mmap(NULL, capacity + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory, capacity, PROT_READ | PROT_WRITE);
    return memory + capacity - nbytes;
}

static void *read_file(const char *prefix, int index, size_t *nbytes) {
    struct stat status;
    int descriptor = open_file(prefix, index, O_RDONLY);
    if (fstat(descriptor, &status)) exit(IO_ERROR);
    char *memory = allocate_guarded(*nbytes = status.st_size);
    if (read(descriptor, memory, *nbytes) != status.st_size) exit(IO_ERROR);
    close(descriptor);
    return memory;
}

static void write_file(const char *prefix, int index, const void *data, ssize_t nbytes) {
    int descriptor = open_file(prefix, index, O_WRONLY | O_CREAT | O_TRUNC);
    if (write(descriptor, data, nbytes) != nbytes) exit(IO_ERROR);
    close(descriptor);
}

static void bind_outputs(void *context, void **outputs, const char *kinds, char kind) {
    int64_t sizes[MAX_RANK];
    for (int index = 0; kinds[index]; index++) {
        if (kinds[index] != kind) continue;
        outputs[index] = allocate_guarded(nnjit_get_output_shape(context, index, sizes));
        nnjit_set_output(context, index, outputs[index]);
    }
}

int main(int, char **arguments) {
    int segment_count = atoi(arguments[1]), input_count = atoi(arguments[2]), output_count = strlen(arguments[4]);
    void *segments[segment_count], *outputs[output_count + 1];
    size_t nbytes, shape_bytes;
    int64_t status, sizes[MAX_RANK];
    for (int index = 0; index < segment_count; index++) segments[index] = read_file("segment", index, &nbytes);
    void *code = read_file("code", 0, &nbytes); // its size is a multiple of a page
    mprotect(code, nbytes, PROT_READ | PROT_EXEC);
    void *pool = nnjit_create_pool(atoi(arguments[3]));
    void *context = nnjit_create_context(read_file("plan", 0, &nbytes), code, segments, pool);

    for (int index = 0; index < input_count; index++) {
        int64_t *shape = read_file("input_shape", index, &shape_bytes);
        void *data = read_file("input", index, &nbytes);
        if ((status = nnjit_set_input(context, index, data, shape_bytes / sizeof *shape, shape))) return status;
    }
    if ((status = nnjit_prepare(context))) return status;
    bind_outputs(context, outputs, arguments[4], '0');
    if ((status = nnjit_run_with_timeout(context, INT64_MAX))) return status;
    bind_outputs(context, outputs, arguments[4], '1');
    for (int index = 0; index < output_count; index++) {
        write_file("output", index, outputs[index], nnjit_get_output_shape(context, index, sizes));
        write_file("output_shape", index, sizes, sizeof sizes);
    }
    return 0;
}
