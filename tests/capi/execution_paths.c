/* Runs one model, output = input + weights, along every execution path. Prints "ok", or the line that failed. */

#define _GNU_SOURCE
#include <NeuralNetworks.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPECT(condition)                                                      \
    if (!(condition)) {                                                        \
        printf("line %d: %s\n%s\n", __LINE__, #condition, nnjit_last_error()); \
        exit(1);                                                               \
    }
#define OK(call) EXPECT((call) == ANEURALNETWORKS_NO_ERROR)

typedef float Vector[4];
static const Vector WEIGHTS = {10, 20, 30, 40}, INPUT = {1, 2, 3, 4};
static const Vector ADDED_ONCE = {11, 22, 33, 44}, ADDED_TWICE = {21, 42, 63, 84};
static const uint32_t KNOWN_DIMS[] = {4}, UNKNOWN_DIMS[] = {0};
static const ANeuralNetworksOperandType VECTOR = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, KNOWN_DIMS, 0, 0};
static ANeuralNetworksCompilation* compilation;

static bool are_equal(const Vector left, const Vector right) { return memcmp(left, right, sizeof(Vector)) == 0; }

/* Creates a memory of `count` vectors, and returns a mapping of it. */
static Vector* create_shared_vectors(size_t count, ANeuralNetworksMemory** memory) {
    size_t size = count * sizeof(Vector);
    int fd = memfd_create("vectors", 0);
    EXPECT(fd >= 0 && ftruncate(fd, size) == 0);
    Vector* view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    OK(ANeuralNetworksMemory_createFromFd(size, PROT_READ | PROT_WRITE, fd, 0, memory));
    close(fd);
    return view;
}

static ANeuralNetworksModel* build_model(void) {
    const ANeuralNetworksOperandType any_length = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, UNKNOWN_DIMS, 0, 0};
    const ANeuralNetworksOperandType integer = {ANEURALNETWORKS_INT32, 0, NULL, 0, 0};
    const int32_t activation = ANEURALNETWORKS_FUSED_NONE;
    const uint32_t inputs[] = {0, 1, 2}, outputs[] = {3};
    ANeuralNetworksMemory* memory;
    memcpy(create_shared_vectors(2, &memory)[1], WEIGHTS, sizeof(Vector));

    ANeuralNetworksModel* model;
    OK(ANeuralNetworksModel_create(&model));
    OK(ANeuralNetworksModel_addOperand(model, &any_length));
    OK(ANeuralNetworksModel_addOperand(model, &VECTOR));
    OK(ANeuralNetworksModel_addOperand(model, &integer));
    OK(ANeuralNetworksModel_addOperand(model, &any_length));
    OK(ANeuralNetworksModel_setOperandValueFromMemory(model, 1, memory, sizeof(Vector), sizeof(Vector)));
    OK(ANeuralNetworksModel_setOperandValue(model, 2, &activation, sizeof activation));
    OK(ANeuralNetworksModel_addOperation(model, ANEURALNETWORKS_ADD, 3, inputs, 1, outputs));
    OK(ANeuralNetworksModel_identifyInputsAndOutputs(model, 1, inputs, 1, outputs));
    OK(ANeuralNetworksModel_relaxComputationFloat32toFloat16(model, true));
    OK(ANeuralNetworksModel_finish(model));
    ANeuralNetworksMemory_free(memory);
    return model;
}

static const ANeuralNetworksDevice* find_device(const char* expected_name) {
    uint32_t count;
    OK(ANeuralNetworks_getDeviceCount(&count));
    for (uint32_t index = 0; index < count; index++) {
        ANeuralNetworksDevice* device;
        const char *name, *version;
        int32_t type;
        int64_t level;
        OK(ANeuralNetworks_getDevice(index, &device));
        OK(ANeuralNetworksDevice_getName(device, &name));
        OK(ANeuralNetworksDevice_getVersion(device, &version));
        OK(ANeuralNetworksDevice_getType(device, &type));
        OK(ANeuralNetworksDevice_getFeatureLevel(device, &level));
        OK(ANeuralNetworksDevice_wait(device));
        EXPECT(version[0] && type == ANEURALNETWORKS_DEVICE_CPU && level == ANEURALNETWORKS_FEATURE_LEVEL_7);
        if (strcmp(name, expected_name) == 0) return device;
    }
    return NULL;
}

static void compile(ANeuralNetworksModel* model, const ANeuralNetworksDevice* device, const char* cache) {
    const uint8_t token[ANEURALNETWORKS_BYTE_SIZE_OF_CACHE_TOKEN] = {1};
    bool supported = false;
    uint32_t alignment, padding;
    OK(ANeuralNetworksModel_getSupportedOperationsForDevices(model, &device, 1, &supported));
    EXPECT(supported);
    OK(ANeuralNetworksCompilation_createForDevices(model, &device, 1, &compilation));
    OK(ANeuralNetworksCompilation_setPreference(compilation, ANEURALNETWORKS_PREFER_LOW_POWER));
    OK(ANeuralNetworksCompilation_setPriority(compilation, ANEURALNETWORKS_PRIORITY_HIGH));
    OK(ANeuralNetworksCompilation_setTimeout(compilation, 600000000000));
    OK(ANeuralNetworksCompilation_setCaching(compilation, cache, token));
    OK(ANeuralNetworksCompilation_finish(compilation));
    OK(ANeuralNetworksCompilation_getPreferredMemoryAlignmentForInput(compilation, 0, &alignment));
    OK(ANeuralNetworksCompilation_getPreferredMemoryPaddingForOutput(compilation, 0, &padding));
    EXPECT(alignment == 64 && padding == 1);
}

static ANeuralNetworksExecution* create_execution(void) {
    ANeuralNetworksExecution* execution;
    OK(ANeuralNetworksExecution_create(compilation, &execution));
    return execution;
}

static ANeuralNetworksExecution* create_bound_execution(const Vector input, Vector output) {
    ANeuralNetworksExecution* execution = create_execution();
    OK(ANeuralNetworksExecution_setInput(execution, 0, &VECTOR, input, sizeof(Vector)));
    OK(ANeuralNetworksExecution_setOutput(execution, 0, &VECTOR, output, sizeof(Vector)));
    return execution;
}

static void test_timing(void) {
    Vector output;
    uint64_t on_hardware, in_driver;
    ANeuralNetworksExecution* execution = create_bound_execution(INPUT, output);
    OK(ANeuralNetworksExecution_setMeasureTiming(execution, true));
    OK(ANeuralNetworksExecution_setTimeout(execution, 600000000000));
    OK(ANeuralNetworksExecution_compute(execution));
    OK(ANeuralNetworksExecution_getDuration(execution, ANEURALNETWORKS_DURATION_ON_HARDWARE, &on_hardware));
    OK(ANeuralNetworksExecution_getDuration(execution, ANEURALNETWORKS_DURATION_IN_DRIVER, &in_driver));
    EXPECT(are_equal(output, ADDED_ONCE) && 0 < on_hardware && on_hardware <= in_driver && in_driver < UINT64_MAX);
    ANeuralNetworksExecution_free(execution);
}

static void test_reuse_in_burst(void) {
    Vector input = {0}, output;
    ANeuralNetworksBurst* burst;
    ANeuralNetworksExecution* execution = create_bound_execution(input, output);
    OK(ANeuralNetworksExecution_setReusable(execution, true));
    OK(ANeuralNetworksBurst_create(compilation, &burst));
    memcpy(input, INPUT, sizeof input);
    OK(ANeuralNetworksExecution_burstCompute(execution, burst));
    memcpy(input, output, sizeof input);
    OK(ANeuralNetworksExecution_burstCompute(execution, burst));
    EXPECT(are_equal(output, ADDED_TWICE));
    ANeuralNetworksBurst_free(burst);
    ANeuralNetworksExecution_free(execution);
}

static void test_start_compute(void) {
    Vector output;
    ANeuralNetworksEvent* event;
    ANeuralNetworksExecution* execution = create_bound_execution(INPUT, output);
    OK(ANeuralNetworksExecution_startCompute(execution, &event));
    ANeuralNetworksEvent_free(event); /* Blocks until the computation ends. */
    EXPECT(are_equal(output, ADDED_ONCE));
    ANeuralNetworksExecution_free(execution);
}

static void test_dependencies(void) {
    Vector input = {0}, middle, output;
    ANeuralNetworksEvent* events[3];
    ANeuralNetworksExecution* first = create_bound_execution(input, middle);
    ANeuralNetworksExecution* second = create_bound_execution(middle, output);
    int fence = eventfd(0, 0), copy;
    OK(ANeuralNetworksEvent_createFromSyncFenceFd(fence, &events[0]));
    OK(ANeuralNetworksEvent_getSyncFenceFd(events[0], &copy));
    close(fence);
    const ANeuralNetworksEvent* const* dependencies = (const ANeuralNetworksEvent* const*)events;
    OK(ANeuralNetworksExecution_startComputeWithDependencies(first, dependencies, 1, 0, &events[1]));
    OK(ANeuralNetworksExecution_startComputeWithDependencies(second, dependencies + 1, 1, 600000000000, &events[2]));
    EXPECT(ANeuralNetworksExecution_compute(first) == ANEURALNETWORKS_BAD_STATE);
    usleep(20000);
    memcpy(input, INPUT, sizeof input);
    EXPECT(eventfd_write(copy, 1) == 0);
    OK(ANeuralNetworksEvent_wait(events[2]));
    EXPECT(are_equal(output, ADDED_TWICE));
    for (int index = 0; index < 3; index++) ANeuralNetworksEvent_free(events[index]);
    ANeuralNetworksExecution_free(first);
    ANeuralNetworksExecution_free(second);
    close(copy);
}

static void test_insufficient_output_size(void) {
    Vector output = {0};
    uint32_t rank, length;
    ANeuralNetworksExecution* execution = create_execution();
    OK(ANeuralNetworksExecution_setInput(execution, 0, &VECTOR, INPUT, sizeof INPUT));
    OK(ANeuralNetworksExecution_setOutput(execution, 0, NULL, output, sizeof output - 1));
    const int insufficient_size = ANEURALNETWORKS_OUTPUT_INSUFFICIENT_SIZE;
    EXPECT(ANeuralNetworksExecution_compute(execution) == insufficient_size);
    EXPECT(ANeuralNetworksExecution_getOutputOperandRank(execution, 0, &rank) == insufficient_size);
    EXPECT(ANeuralNetworksExecution_getOutputOperandDimensions(execution, 0, &length) == insufficient_size);
    EXPECT(rank == 1 && length == 4 && output[3] == 0);
    ANeuralNetworksExecution_free(execution);
}

static void test_padded_file_memory(void) {
    ANeuralNetworksMemory* memory;
    Vector* vectors = create_shared_vectors(4, &memory);
    ANeuralNetworksExecution* execution = create_execution();
    const size_t padded = 2 * sizeof(Vector);
    OK(ANeuralNetworksExecution_enableInputAndOutputPadding(execution, true));
    OK(ANeuralNetworksExecution_setInputFromMemory(execution, 0, &VECTOR, memory, 0, padded));
    OK(ANeuralNetworksExecution_setOutputFromMemory(execution, 0, &VECTOR, memory, padded, padded));
    memcpy(vectors[0], INPUT, sizeof INPUT);
    OK(ANeuralNetworksExecution_compute(execution));
    EXPECT(are_equal(vectors[2], ADDED_ONCE));
    ANeuralNetworksExecution_free(execution);
    ANeuralNetworksMemory_free(memory);
}

static void test_memory_from_descriptor(void) {
    ANeuralNetworksMemoryDesc* desc;
    ANeuralNetworksMemory *file, *source, *result;
    OK(ANeuralNetworksMemoryDesc_create(&desc));
    OK(ANeuralNetworksMemoryDesc_addInputRole(desc, compilation, 0, 1.0f));
    OK(ANeuralNetworksMemoryDesc_addOutputRole(desc, compilation, 0, 0.5f));
    OK(ANeuralNetworksMemoryDesc_setDimensions(desc, 1, KNOWN_DIMS));
    OK(ANeuralNetworksMemoryDesc_finish(desc));
    OK(ANeuralNetworksMemory_createFromDesc(desc, &source));
    OK(ANeuralNetworksMemory_createFromDesc(desc, &result));
    ANeuralNetworksMemoryDesc_free(desc);

    Vector* view = create_shared_vectors(1, &file);
    memcpy(view, INPUT, sizeof INPUT);
    OK(ANeuralNetworksMemory_copy(file, source));
    ANeuralNetworksExecution* execution = create_execution();
    OK(ANeuralNetworksExecution_setReusable(execution, true));
    OK(ANeuralNetworksExecution_setInputFromMemory(execution, 0, &VECTOR, source, 0, 0));
    OK(ANeuralNetworksExecution_setOutputFromMemory(execution, 0, NULL, result, 0, 0));
    OK(ANeuralNetworksExecution_compute(execution));
    OK(ANeuralNetworksMemory_copy(result, source));
    OK(ANeuralNetworksExecution_compute(execution));
    OK(ANeuralNetworksMemory_copy(result, file));
    EXPECT(are_equal(*view, ADDED_TWICE));
    ANeuralNetworksExecution_free(execution);
    ANeuralNetworksMemory_free(file);
    ANeuralNetworksMemory_free(source);
    ANeuralNetworksMemory_free(result);
}

static void* repeat_timing_test(void* unused) {
    EXPECT(nnjit_last_error()[0] == 0); /* The last error is thread-local. */
    for (int iteration = 0; iteration < 20; iteration++) test_timing();
    return unused;
}

/* Takes the name of a device and a cache directory. */
int main(int count, char** arguments) {
    EXPECT(count == 3 && ANeuralNetworks_getRuntimeFeatureLevel() == ANEURALNETWORKS_FEATURE_LEVEL_7);
    EXPECT(ANeuralNetworks_getDefaultLoopTimeout() == 2000000000);
    EXPECT(ANeuralNetworks_getMaximumLoopTimeout() == 15000000000);
    ANeuralNetworksModel* model = build_model();
    compile(model, find_device(arguments[1]), arguments[2]);
    test_timing();
    test_reuse_in_burst();
    test_start_compute();
    test_dependencies();
    test_insufficient_output_size();
    test_padded_file_memory();
    test_memory_from_descriptor();

    pthread_t threads[4];
    for (int index = 0; index < 4; index++) pthread_create(&threads[index], NULL, repeat_timing_test, NULL);
    for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL);
    ANeuralNetworksCompilation_free(compilation);
    ANeuralNetworksModel_free(model);
    puts("ok");
    return 0;
}
