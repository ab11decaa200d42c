/* Goes through the C API of a CPU package that takes 1 to 40 rows. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "model.h"
#include "toy.h"

static void *run_many(void *instance) {
    Toy toy;
    for (int turn = 0; turn < 200; turn++) {
        fill(&toy, 1 + turn % MOST_ROWS);
        REQUIRE(model_run(instance, toy.shapes, toy.inputs, toy.outputs, NULL) == SKETCHFUSE_OK);
        verify(&toy);
        if (turn % 64 == 0) usleep(3000); /* lets the workers fall asleep */
    }
    return NULL;
}

static void check_description(void) {
    const sketchfuse_description *model = model_describe();
    REQUIRE(model->input_count == MODEL_INPUT_COUNT && model->output_count == MODEL_OUTPUT_COUNT);
    REQUIRE(!strcmp(model->inputs[1].name, "order") && model->inputs[1].type == SKETCHFUSE_I32);
    REQUIRE(model->outputs[0].shape[0] == -1 && model->outputs[0].shape[1] == WIDTH);
    REQUIRE(MODEL_OUTPUT_0_BYTES == sizeof(float[MOST_ROWS][WIDTH]) && model->workspace_bytes == MODEL_WORKSPACE_BYTES);
    REQUIRE(!strcmp(model->metadata[0].key, "author") && !strcmp(model->metadata[0].value, "toy"));
}

static void check_errors(model_instance *instance) {
    Toy toy;
    sketchfuse_error error;
    fill(&toy, 3);
    int64_t extents[2], *output_shapes[] = {extents};
    REQUIRE(model_output_shapes(toy.shapes, output_shapes, NULL) == SKETCHFUSE_OK && extents[0] == 3);
    REQUIRE(model_run(NULL, toy.shapes, toy.inputs, toy.outputs, NULL) == SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(model_run(instance, NULL, toy.inputs, toy.outputs, NULL) == SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(model_run(instance, toy.shapes, NULL, toy.outputs, NULL) == SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(model_finish(instance, NULL) == SKETCHFUSE_BAD_ARGUMENT);
    toy.order[5] = WIDTH;
    REQUIRE(model_run(instance, toy.shapes, toy.inputs, toy.outputs, NULL) == SKETCHFUSE_BAD_INDEX);
    toy.inputs[0] = (char *)toy.x + 1;
    REQUIRE(model_run(instance, toy.shapes, toy.inputs, toy.outputs, &error) == SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(strstr(error.message, "'x' must be aligned"));
    toy.x_shape[0] = MOST_ROWS + 1;
    REQUIRE(model_run(instance, toy.shapes, toy.inputs, toy.outputs, &error) == SKETCHFUSE_BAD_SHAPE);
    REQUIRE(strstr(error.message, "from 1 to 40") && strstr(model_status_text(SKETCHFUSE_BAD_SHAPE), "shapes"));

    _Alignas(64) char small[64];
    REQUIRE(model_create(&(sketchfuse_options){.workspace = small, .workspace_bytes = 64}, &instance, NULL) ==
            SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(model_create(&(sketchfuse_options){.reserved[7] = 1}, &instance, NULL) == SKETCHFUSE_BAD_ARGUMENT);
    REQUIRE(model_create(&(sketchfuse_options){.weights_path = "none"}, &instance, NULL) == SKETCHFUSE_BAD_WEIGHTS);
    REQUIRE(model_create(&(sketchfuse_options){.weights_path = "."}, &instance, NULL) == SKETCHFUSE_BAD_WEIGHTS);
    REQUIRE(model_create(&(sketchfuse_options){.weights_path = "model.h"}, &instance, NULL) == SKETCHFUSE_BAD_WEIGHTS);
    REQUIRE(!instance);
    model_destroy(NULL);
}

int main(void) {
    check_description();
    static _Alignas(64) char workspace[MODEL_WORKSPACE_BYTES], weights[1 + MODEL_WEIGHTS_BYTES];
    FILE *file = fopen("model.weights", "rb");
    REQUIRE(file && fread(weights + 1, MODEL_WEIGHTS_BYTES, 1, file) == 1 && !fclose(file));

    model_instance *plain, *supplied, *borrower;
    REQUIRE(model_create(&(sketchfuse_options){.threads = 3}, &plain, NULL) == SKETCHFUSE_OK);
    sketchfuse_options options = {.weights = weights + 1, .weights_bytes = MODEL_WEIGHTS_BYTES, .threads = 2,
                                  .workspace = workspace, .workspace_bytes = sizeof workspace};
    REQUIRE(model_create(&options, &supplied, NULL) == SKETCHFUSE_OK);
    REQUIRE(model_create(&(sketchfuse_options){.pool = model_pool(plain)}, &borrower, NULL) == SKETCHFUSE_OK);
    check_errors(plain);

    model_instance *users[] = {plain, plain, supplied, borrower};
    pthread_t threads[4];
    for (int at = 0; at < 4; at++) REQUIRE(!pthread_create(&threads[at], NULL, run_many, users[at]));
    for (int at = 0; at < 4; at++) pthread_join(threads[at], NULL);
    REQUIRE(memcmp(workspace + 64, (char[WIDTH]){0}, WIDTH));

    Toy toy;
    sketchfuse_timing timings[2];
    fill(&toy, MOST_ROWS);
    REQUIRE(model_profile(borrower, toy.shapes, toy.inputs, toy.outputs, timings, NULL, NULL) == SKETCHFUSE_OK);
    REQUIRE(!strcmp(timings[1].kernel, "gather") && timings[1].seconds > 0);
    model_launch_timing launches[3] = {{0}};
    size_t count = 1;
    REQUIRE(!model_profile_launches(borrower, toy.shapes, toy.inputs, toy.outputs, launches, &count, NULL, NULL));
    REQUIRE(count == 2 && launches[0].tasks == MOST_ROWS && !launches[1].tasks);
    count = 3;
    REQUIRE(!model_profile_launches(borrower, toy.shapes, toy.inputs, toy.outputs, launches, &count, NULL, NULL));
    REQUIRE(count == 2 && launches[1].kernel == 1 && launches[1].tasks == WIDTH && launches[1].seconds > 0);
    REQUIRE(model_profile_launches(borrower, toy.shapes, toy.inputs, toy.outputs, NULL, &count, NULL, NULL) ==
            SKETCHFUSE_BAD_ARGUMENT);
    model_destroy(borrower), model_destroy(supplied), model_destroy(plain);
}
