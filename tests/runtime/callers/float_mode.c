/* Runs y = x * x in each unusual floating-point mode, on instances that were created in each. */
#include <stdio.h>
#include <string.h>

#include "model.h"

#ifdef __x86_64__
#include <xmmintrin.h>
/* The default; flushing; rounding down, up and to zero; traps. */
static const unsigned long MODES[] = {0x1F80, 0x9FC0, 0x3F80, 0x5F80, 0x7F80, 0x1000};
static unsigned long get_mode(void) { return _mm_getcsr() & ~0x3F; }
static void set_mode(unsigned long mode) { _mm_setcsr(mode); }
#else
/* The default; flushing; rounding up, down and to zero; one NaN for all. */
static const unsigned long MODES[] = {0, 1 << 24, 1 << 22, 2 << 22, 3 << 22, 1 << 25};
static unsigned long get_mode(void) { return __builtin_aarch64_get_fpcr(); }
static void set_mode(unsigned long mode) { __builtin_aarch64_set_fpcr(mode); }
#endif

enum { COUNT = MODEL_INPUT_0_ELEMENTS, MODE_COUNT = sizeof MODES / sizeof *MODES };
static float x[COUNT], y[COUNT], expected[COUNT];

int main(void) {
    /* Products that are denormal, that round either way, that overflow, and a NaN with a payload. */
    const float samples[] = {1e-20f, 1.1f, 1.3f, 1.7f, 1e30f, __builtin_nanf("5"), 3e-21f};
    for (int at = 0; at < COUNT; at++) x[at] = samples[at % 7], expected[at] = x[at] * x[at];
    for (int threads = 1; threads <= 3; threads += 2)
        for (int at_load = 0; at_load < MODE_COUNT; at_load++) {
            model_instance *instance;
            set_mode(MODES[at_load]);
            if (model_create(&(sketchfuse_options){.threads = threads}, &instance, NULL)) return 1;
            if (get_mode() != MODES[at_load]) return puts("loading changed the mode"), 1;
            for (int at_run = 0; at_run < MODE_COUNT; at_run++) {
                set_mode(MODES[at_run]);
                if (model_run(instance, NULL, (const void *[]){x}, (void *[]){y}, NULL)) return 1;
                if (get_mode() != MODES[at_run]) return puts("running changed the mode"), 1;
                if (memcmp(y, expected, sizeof y)) return printf("loaded in mode %d, ran in %d", at_load, at_run), 1;
            }
            model_destroy(instance);
        }
}
