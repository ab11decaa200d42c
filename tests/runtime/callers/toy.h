/* Checks a package made by toy_programs.py. The test defines WEIGHTS, the toy model's 32 weights. */
#include <math.h>

#include "require.h"

enum { WIDTH = 32, MOST_ROWS = 40 };
static const float toy_weights[WIDTH] = {WEIGHTS};

typedef struct {
    float x[MOST_ROWS][WIDTH], y[MOST_ROWS][WIDTH];
    int32_t order[WIDTH];
    int64_t x_shape[2], order_shape[1];
    const int64_t *shapes[2];
    const void *inputs[2];
    void *outputs[1];
} Toy;

static void fill(Toy *toy, int rows) {
    for (int at = 0; at < WIDTH; at++) {
        toy->order[at] = (at * 7 + rows) % WIDTH;
        for (int row = 0; row < rows; row++) toy->x[row][at] = (float)(row - at) / 8, toy->y[row][at] = NAN;
    }
    toy->x_shape[0] = rows, toy->x_shape[1] = toy->order_shape[0] = WIDTH;
    toy->shapes[0] = toy->x_shape, toy->shapes[1] = toy->order_shape;
    toy->inputs[0] = toy->x, toy->inputs[1] = toy->order, toy->outputs[0] = toy->y;
}

static void verify(const Toy *toy) {
    for (int row = 0; row < toy->x_shape[0]; row++)
        for (int at = 0; at < WIDTH; at++) {
            float expected = toy->x[row][toy->order[at]] * toy_weights[toy->order[at]] + 2 * toy_weights[at];
            REQUIRE(fabsf(toy->y[row][at] - expected) < 1e-5f);
        }
}
