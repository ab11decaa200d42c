/* Calls a package that keeps a log, `f32[2, past]`, and a running total. test_c_callers.py has its model. Buffers are on
 * the heap, and no larger than the package asks for, so that the sanitizer sees any overrun. */
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "require.h"

static sketchfuse_error error;

/* Appends a column of `value` and its negative, and gives the sum of each column's maximum. */
static sketchfuse_status append(model_instance *instance, float value, float *sum) {
    int64_t shape[1];
    sketchfuse_status status = model_next_output_shapes(instance, NULL, (int64_t *[]){shape}, &error);
    if (status != SKETCHFUSE_OK) return status;
    float *row = malloc(shape[0] * sizeof *row);
    status = model_run(instance, NULL, (const void *[]){(float[]){value, -value}}, (void *[]){row}, &error);
    *sum = 0;
    for (int64_t at = 0; at < shape[0]; at++) *sum += row[at];
    free(row);
    return status;
}

int main(void) {
    REQUIRE(model_describe()->input_count == 1 && model_describe()->output_count == 1 && model_state_count() == 2);
    REQUIRE(!strcmp(model_describe_state(0)->name, "log") && model_describe_state(0)->shape[1] == -1);
    REQUIRE(model_describe_state(2) == NULL);
    model_instance *first, *second;
    REQUIRE(model_create(NULL, &first, &error) == SKETCHFUSE_OK && model_create(NULL, &second, &error) == SKETCHFUSE_OK);
    float sum;
    for (int turn = 1; turn <= 6; turn++) REQUIRE(append(first, turn, &sum) == SKETCHFUSE_OK);
    REQUIRE(sum == 21 && append(first, 7, &sum) == SKETCHFUSE_BAD_SHAPE && strstr(error.message, "the state is full"));

    int64_t shape[2], total_shape[2];
    REQUIRE(model_get_state(first, 0, shape, NULL, &error) == SKETCHFUSE_OK && shape[0] == 2 && shape[1] == 6);
    float *log = malloc(12 * sizeof *log), *total = malloc(2 * sizeof *total);
    REQUIRE(model_get_state(first, 0, shape, log, &error) == SKETCHFUSE_OK && log[1] == 2 && log[11] == -6);
    REQUIRE(model_get_state(first, 1, total_shape, total, &error) == SKETCHFUSE_OK && total[1] == -21);
    REQUIRE(model_get_state(first, 2, shape, NULL, &error) == SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(model_get_state(first, 0, NULL, NULL, &error) == SKETCHFUSE_BAD_ARGUMENT);

    const int64_t *shapes[] = {shape, total_shape};
    shape[1] = 7;
    REQUIRE(model_set_state(second, shapes, (const void *[]){log, total}, &error) == SKETCHFUSE_BAD_SHAPE);
    shape[1] = -1;
    REQUIRE(model_set_state(second, shapes, (const void *[]){log, total}, &error) == SKETCHFUSE_BAD_SHAPE);
    shape[1] = 3;
    REQUIRE(model_set_state(second, shapes, (const void *[]){log, NULL}, &error) == SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(model_set_state(second, NULL, NULL, &error) == SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(model_set_state(second, shapes, (const void *[]){log, total}, &error) == SKETCHFUSE_OK);
    REQUIRE(append(second, 10, &sum) == SKETCHFUSE_OK && sum == 4 + 5 + 6 + 10);

    REQUIRE(model_reset(first, 2, &error) == SKETCHFUSE_BAD_ARGUMENT && strstr(error.message, "'total'"));
    REQUIRE(model_reset(NULL, 0, &error) == SKETCHFUSE_BAD_ARGUMENT && model_reset(first, 0, &error) == SKETCHFUSE_OK);
    REQUIRE(append(first, 5, &sum) == SKETCHFUSE_OK && sum == 5);
    REQUIRE(model_get_state(first, 1, total_shape, total, &error) == SKETCHFUSE_OK && total[0] == 5);
    free(log), free(total);
    model_destroy(first), model_destroy(second);
}
