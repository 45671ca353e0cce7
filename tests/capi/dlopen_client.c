/* Opens the library as TensorFlow Lite and PyTorch do, with local symbols, and prints how many devices it has. */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

int main(int count, char** arguments) {
    for (int iteration = 0; count == 2 && iteration < 2; iteration++) {
        void* library = dlopen(arguments[1], RTLD_LAZY | RTLD_LOCAL);
        int (*get_device_count)(uint32_t*) = dlsym(library, "ANeuralNetworks_getDeviceCount");
        uint32_t devices = 0;
        int code = get_device_count(&devices);
        printf("code %d, %u devices\n", code, devices);
        dlclose(library);
    }
    return 0;
}
