/* Times a reused execution of an ADD of four floats, then creates, computes and frees many. c_api.py runs it. */

#include <NeuralNetworks.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define OK(call) \
    if (call) exit(fprintf(stderr, "%s\n", nnjit_last_error()) > 0)

static float input[4], output[4];

static double get_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static long get_resident_bytes(void) {
    long pages = 0;
    FILE* statistics = fopen("/proc/self/statm", "r");
    if (!statistics || fscanf(statistics, "%*d %ld", &pages) != 1) exit(1);
    fclose(statistics);
    return pages * sysconf(_SC_PAGESIZE);
}

static ANeuralNetworksCompilation* compile(void) {
    const uint32_t shape[] = {4}, inputs[] = {0, 0, 2}, outputs[] = {1};
    const ANeuralNetworksOperandType vector = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, shape, 0, 0};
    const ANeuralNetworksOperandType integer = {ANEURALNETWORKS_INT32, 0, NULL, 0, 0};
    const int32_t activation = ANEURALNETWORKS_FUSED_NONE;
    ANeuralNetworksModel* model;
    ANeuralNetworksCompilation* compilation;
    OK(ANeuralNetworksModel_create(&model));
    for (int index = 0; index < 3; index++) OK(ANeuralNetworksModel_addOperand(model, index < 2 ? &vector : &integer));
    OK(ANeuralNetworksModel_setOperandValue(model, 2, &activation, sizeof activation));
    OK(ANeuralNetworksModel_addOperation(model, ANEURALNETWORKS_ADD, 3, inputs, 1, outputs));
    OK(ANeuralNetworksModel_identifyInputsAndOutputs(model, 1, inputs, 1, outputs));
    OK(ANeuralNetworksModel_finish(model));
    OK(ANeuralNetworksCompilation_create(model, &compilation));
    OK(ANeuralNetworksCompilation_finish(compilation));
    ANeuralNetworksModel_free(model);
    return compilation;
}

static ANeuralNetworksExecution* create_execution(ANeuralNetworksCompilation* compilation) {
    ANeuralNetworksExecution* execution;
    OK(ANeuralNetworksExecution_create(compilation, &execution));
    OK(ANeuralNetworksExecution_setInput(execution, 0, NULL, input, sizeof input));
    OK(ANeuralNetworksExecution_setOutput(execution, 0, NULL, output, sizeof output));
    return execution;
}

static void run_cycles(ANeuralNetworksCompilation* compilation, int count) {
    while (count--) {
        ANeuralNetworksExecution* execution = create_execution(compilation);
        OK(ANeuralNetworksExecution_compute(execution));
        ANeuralNetworksExecution_free(execution);
    }
}

/* Takes the number of batches, their size, and the number of cycles. */
int main(int count, char** arguments) {
    if (count != 4) return 2;
    const int batch_count = atoi(arguments[1]), batch_size = atoi(arguments[2]), cycle_count = atoi(arguments[3]);
    ANeuralNetworksCompilation* compilation = compile();
    ANeuralNetworksExecution* reused = create_execution(compilation);
    OK(ANeuralNetworksExecution_setReusable(reused, true));
    double best_seconds = 1e9;
    for (int batch = 0; batch < batch_count; batch++) {
        double start = get_seconds();
        for (int iteration = 0; iteration < batch_size; iteration++) OK(ANeuralNetworksExecution_compute(reused));
        double seconds_per_call = (get_seconds() - start) / batch_size;
        if (seconds_per_call < best_seconds) best_seconds = seconds_per_call;
    }

    run_cycles(compilation, batch_size);
    long initial_bytes = get_resident_bytes();
    double start = get_seconds();
    run_cycles(compilation, cycle_count);
    printf("%g %g %ld\n", best_seconds, (get_seconds() - start) / cycle_count, get_resident_bytes() - initial_bytes);
    return 0;
}
