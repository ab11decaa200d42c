/* Forks around two OpenCL packages, `first` and `second`, that take 3 rows and embed their weights. */
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "first.h"
#include "second.h"
#include "toy.h"

static first_instance *inherited;
static char *program;

static void in_child(void (*action)(void)) {
    if (!fork()) alarm(60), action(), _exit(0);
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
}

static void works(void) {
    Toy toy;
    second_instance *instance;
    fill(&toy, 3);
    REQUIRE(!second_create(NULL, &instance, NULL) && !second_run(instance, NULL, toy.inputs, toy.outputs, NULL));
    verify(&toy);
    second_destroy(instance);
}

static void is_refused(void) {
    Toy toy;
    sketchfuse_error error;
    first_instance *same;
    second_instance *other;
    fill(&toy, 3);
    REQUIRE(first_create(NULL, &same, &error) == SKETCHFUSE_UNSUPPORTED && strstr(error.message, "fork"));
    REQUIRE(second_create(NULL, &other, NULL) == SKETCHFUSE_UNSUPPORTED);
    if (!inherited) return;
    REQUIRE(second_create(&(sketchfuse_options){.queue = first_queue(inherited)}, &other, NULL) ==
            SKETCHFUSE_UNSUPPORTED);
    REQUIRE(first_run(inherited, NULL, toy.inputs, toy.outputs, NULL) == SKETCHFUSE_UNSUPPORTED);
    REQUIRE(first_finish(inherited, NULL) == SKETCHFUSE_UNSUPPORTED);
    first_destroy(inherited);
}

static void works_after_exec(void) { REQUIRE(!execl(program, program, "again", (char *)NULL)); }

int main(int count, char **arguments) {
    if (count > 1) return works(), 0;
    program = arguments[0];
    in_child(works);
    REQUIRE(!first_create(NULL, &inherited, NULL));
    in_child(is_refused);
    in_child(works_after_exec);
    first_destroy(inherited), inherited = NULL;
    in_child(is_refused);
    works();
}
