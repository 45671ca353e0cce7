/* Adds a bias to a vector through NNAPI's C interface.
 *
 *   nnjit capi build/capi
 *   cc examples/c/add.c -o add $(PKG_CONFIG_PATH=build/capi/lib/pkgconfig pkg-config --cflags --libs neuralnetworks)
 *   ./add
 */

#include <android/NeuralNetworks.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int code) {
    if (code == ANEURALNETWORKS_NO_ERROR) return;
    fprintf(stderr, "error %d: %s\n", code, nnjit_last_error());
    exit(1);
}

int main(void) {
    enum { INPUT, BIAS, ACTIVATION, OUTPUT }; /* Operands are numbered in the order of adding. */
    const uint32_t shape[] = {4};
    const ANeuralNetworksOperandType vector = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, shape, 0, 0};
    const ANeuralNetworksOperandType integer = {ANEURALNETWORKS_INT32, 0, NULL, 0, 0};
    const float bias[] = {10, 20, -30, 40};
    const int32_t relu = ANEURALNETWORKS_FUSED_RELU;
    const uint32_t inputs[] = {INPUT, BIAS, ACTIVATION}, outputs[] = {OUTPUT};

    ANeuralNetworksModel* model;
    check(ANeuralNetworksModel_create(&model));
    check(ANeuralNetworksModel_addOperand(model, &vector));
    check(ANeuralNetworksModel_addOperand(model, &vector));
    check(ANeuralNetworksModel_addOperand(model, &integer));
    check(ANeuralNetworksModel_addOperand(model, &vector));
    check(ANeuralNetworksModel_setOperandValue(model, BIAS, bias, sizeof bias));
    check(ANeuralNetworksModel_setOperandValue(model, ACTIVATION, &relu, sizeof relu));
    check(ANeuralNetworksModel_addOperation(model, ANEURALNETWORKS_ADD, 3, inputs, 1, outputs));
    check(ANeuralNetworksModel_identifyInputsAndOutputs(model, 1, inputs, 1, outputs));
    check(ANeuralNetworksModel_finish(model));

    ANeuralNetworksCompilation* compilation;
    check(ANeuralNetworksCompilation_create(model, &compilation));
    check(ANeuralNetworksCompilation_finish(compilation));

    const float input[] = {1, 2, 3, 4};
    float output[4];
    ANeuralNetworksExecution* execution;
    check(ANeuralNetworksExecution_create(compilation, &execution));
    check(ANeuralNetworksExecution_setInput(execution, 0, NULL, input, sizeof input));
    check(ANeuralNetworksExecution_setOutput(execution, 0, NULL, output, sizeof output));
    check(ANeuralNetworksExecution_compute(execution));
    printf("%g %g %g %g\n", output[0], output[1], output[2], output[3]);

    ANeuralNetworksExecution_free(execution);
    ANeuralNetworksCompilation_free(compilation);
    ANeuralNetworksModel_free(model);
    return 0;
}
