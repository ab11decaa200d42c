/* An assertion that no build flag turns off. */
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))
