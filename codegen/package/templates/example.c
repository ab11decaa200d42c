/* Runs the model once, on inputs of zeros. From this folder:
 *
 *     cc example.c lib@package@.a -lm -lpthread -ldl && ./a.out
 */
#include <stdio.h>
#include <stdlib.h>

#include "package.h"

int main(void) {
    const sketchfuse_description *description = package_describe();

    /* One spare entry, since C has no empty arrays. */
    const int64_t *shapes[PACKAGE_INPUT_COUNT + 1] = {0};
    const void *inputs[PACKAGE_INPUT_COUNT + 1] = {0};
    void *outputs[PACKAGE_OUTPUT_COUNT + 1] = {0};
    for (size_t i = 0; i < description->input_count; i++) {
        shapes[i] = description->inputs[i].example_shape;
        inputs[i] = calloc(description->inputs[i].largest_bytes, 1);
    }
    int64_t extents[PACKAGE_OUTPUT_COUNT + 1][16], *output_shapes[PACKAGE_OUTPUT_COUNT + 1] = {0};
    for (size_t i = 0; i < description->output_count; i++) {
        outputs[i] = malloc(description->outputs[i].largest_bytes);
        output_shapes[i] = extents[i];
    }

    /* In place of NULL, a sketchfuse_options sets the weights' path, the threads or the device. */
    package_instance *instance;
    sketchfuse_error error;
    sketchfuse_status status = package_create(NULL, &instance, &error);
    if (status == SKETCHFUSE_OK) status = package_run_shaped(instance, shapes, inputs, outputs, output_shapes, &error);
    if (status != SKETCHFUSE_OK) fprintf(stderr, "%s\n", error.message);

    for (size_t i = 0; status == SKETCHFUSE_OK && i < description->output_count; i++) {
        const sketchfuse_tensor *tensor = &description->outputs[i];
        size_t elements = 1;
        for (size_t axis = 0; axis < tensor->rank; axis++) elements *= (size_t)extents[i][axis];
        printf("%s: %zu elements", tensor->name, elements);
        for (size_t at = 0; tensor->type == SKETCHFUSE_F32 && at < elements && at < 4; at++)
            printf("%s %g", at ? "" : ", starting", ((const float *)outputs[i])[at]);
        printf("\n");
    }

    package_destroy(instance);
    for (size_t i = 0; i < description->input_count; i++) free((void *)inputs[i]);
    for (size_t i = 0; i < description->output_count; i++) free(outputs[i]);
    return status != SKETCHFUSE_OK;
}
