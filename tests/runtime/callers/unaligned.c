/* Queues y = 2 * x on the caller's own memory, at every offset that is a whole number of elements. */
#include <stdio.h>
#include <string.h>

#include "model.h"

int clGetCommandQueueInfo(void *, unsigned, size_t, void *, size_t *);
void *clCreateBuffer(void *, uint64_t, size_t, void *, int *);
int clEnqueueReadBuffer(void *, void *, unsigned, size_t, size_t, void *, unsigned, void *, void *);
enum { QUEUE_CONTEXT = 0x1090, USE_HOST_MEMORY = 8, COUNT = 256, ROOM = COUNT + 8 };

int main(void) {
    model_instance *instance;
    sketchfuse_error error;
    void *context;
    if (model_create(NULL, &instance, &error)) return puts(error.message), 1;
    clGetCommandQueueInfo(model_queue(instance), QUEUE_CONTEXT, sizeof context, &context, NULL);
    for (int turn = 0; turn < 25; turn++) {
        static _Alignas(128) ELEMENT memory[25][2][2 * COUNT];
        ELEMENT *x = memory[turn][0] + turn / 5, *y = memory[turn][1] + turn % 5, result[ROOM];
        for (int at = 0; at < ROOM; at++) x[at] = at + turn, y[at] = -1;
        void *input = clCreateBuffer(context, USE_HOST_MEMORY, sizeof result, x, NULL);
        void *output = clCreateBuffer(context, USE_HOST_MEMORY, sizeof result, y, NULL);
        if (model_enqueue(instance, NULL, &input, &output, &error)) return puts(error.message), 1;
        clEnqueueReadBuffer(model_queue(instance), output, 1, 0, sizeof result, result, 0, NULL, NULL);
        for (int at = 0; at < ROOM; at++)
            if (result[at] != (at < COUNT ? 2 * (at + turn) : -1)) return printf("turn %d, element %d", turn, at), 1;
    }
    model_destroy(instance);
}
