/* Calls a package that has a host program. test_c_callers.py has its model. Buffers are on the heap, and no larger
 * than the package asks for, so that the sanitizer sees any overrun. */
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "require.h"

static int stop_at_second_call(void *calls) { return ++*(int *)calls == 2; }

int main(void) {
    model_instance *instance;
    sketchfuse_error error;
    REQUIRE(model_create(&(sketchfuse_options){.threads = 3}, &instance, &error) == SKETCHFUSE_OK);
    for (int64_t count = 1; count <= 40; count += 13) {
        const int64_t *shapes[] = {&count, NULL};
        int64_t places_shape[2], halves_shape[2], *output_shapes[] = {places_shape, halves_shape};
        REQUIRE(model_output_shapes(shapes, output_shapes, &error) == SKETCHFUSE_OK);
        REQUIRE(places_shape[1] == 40 && halves_shape[0] == 8 && halves_shape[1] == count);
        float *x = malloc(count * sizeof *x), *halves = malloc(8 * count * sizeof *halves), floor = 1;
        int64_t *places = malloc(40 * sizeof *places);
        const void *inputs[] = {x, &floor};
        void *outputs[] = {places, halves};
        for (int64_t at = 0; at < count; at++) x[at] = at % 3 ? 0 : 8;

        REQUIRE(model_run_shaped(instance, shapes, inputs, outputs, output_shapes, &error) == SKETCHFUSE_OK);
        REQUIRE(places_shape[0] == 1 && places_shape[1] == (count + 2) / 3 && halves_shape[0] == 3);
        for (int64_t at = 0; at < places_shape[1]; at++) REQUIRE(places[at] == 3 * at);
        for (int64_t at = 0; at < 3 * count; at++) REQUIRE(halves[at] == x[at % count] / (2 << at / count));
        REQUIRE(model_run_shaped(instance, shapes, inputs, outputs, NULL, &error) == SKETCHFUSE_BAD_ARGUMENT);

        x[0] = 1024;
        REQUIRE(model_run(instance, shapes, inputs, outputs, &error) == SKETCHFUSE_BAD_SHAPE);
        REQUIRE(strstr(error.message, "a size of 9, but the package allows 0 to 8"));

        int calls = 0;
        floor = -1;
        model_set_interrupt(instance, stop_at_second_call, &calls);
        REQUIRE(model_run(instance, shapes, inputs, outputs, &error) == SKETCHFUSE_INTERRUPTED && calls == 2);
        model_set_interrupt(instance, NULL, NULL);
        free(x), free(halves), free(places);
    }
    model_destroy(instance);
}
