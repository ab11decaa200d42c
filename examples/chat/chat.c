/* ./chat QUESTION: prints the model's answer as it comes. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "smol.h"

enum { TOKENS = SMOL_OUTPUT_0_ELEMENTS, LONGEST_RUN = SMOL_INPUT_0_ELEMENTS };
enum { LONGEST_TOKEN = 128, LONGEST_QUESTION = 4000, LONGEST_ANSWER = 200 };

static struct {
    size_t length;
    unsigned char bytes[LONGEST_TOKEN];
} vocabulary[TOKENS];
static int64_t prompt[LONGEST_QUESTION + 32];
static int prompt_length;
static float logits[TOKENS];

static int read_vocabulary(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int count = 0;
    for (char line[2 * LONGEST_TOKEN + 1]; count < TOKENS && fscanf(file, "%256s", line) == 1; count++)
        for (const char *pair = line; pair[0] && pair[1]; pair += 2)
            sscanf(pair, "%2hhx", &vocabulary[count].bytes[vocabulary[count].length++]);
    fclose(file);
    return count == TOKENS;
}

/* TOKENS if there is none. */
static int find(const char *text, size_t length) {
    int token = 0;
    for (; token < TOKENS; token++)
        if (vocabulary[token].length == length && !memcmp(vocabulary[token].bytes, text, length)) break;
    return token;
}

/* Byte-pair encoding: of all neighbours that make a token, those that make the earliest are joined first. */
static void encode_word(const char *word, size_t length) {
    size_t starts[length + 1], count = length;
    for (size_t at = 0; at <= length; at++) starts[at] = at;
    for (;; count--) {
        size_t best = 0;
        int earliest = TOKENS;
        for (size_t at = 1; at < count; at++) {
            int token = find(word + starts[at - 1], starts[at + 1] - starts[at - 1]);
            if (token < earliest) earliest = token, best = at;
        }
        if (!best) break;
        memmove(starts + best, starts + best + 1, (count - best) * sizeof *starts);
    }
    for (size_t at = 0; at < count; at++) {
        int token = find(word + starts[at], starts[at + 1] - starts[at]);
        if (token < TOKENS) prompt[prompt_length++] = token;
    }
}

static int kind(unsigned char byte) {
    return isalpha(byte) || byte > 127 ? 'a' : isdigit(byte) ? '0' : isspace(byte) ? ' ' : '.';
}

/* A word is a digit, or a run of one kind with the space before it. The real tokenizer has a few more rules. */
static void encode(const char *text) {
    for (size_t length; *text; text += length) {
        length = text[0] == ' ' && text[1] && kind(text[1]) != '0' ? 2 : 1;
        while (text[length] && kind(text[length]) == kind(text[length - 1]) && kind(text[length]) != '0') length++;
        encode_word(text, length);
    }
}

static void add_marker(const char *marker) { prompt[prompt_length++] = find(marker, strlen(marker)); }

/* The instance keeps the cache, so a run is given only the tokens that are new. */
static sketchfuse_status feed(smol_instance *model, const int64_t *tokens, int count, sketchfuse_error *error) {
    const int64_t *shapes[] = {(const int64_t[]){1, count}};
    return smol_run(model, shapes, (const void *[]){tokens}, (void *[]){logits}, error);
}

static sketchfuse_status answer(smol_instance *model, sketchfuse_error *error) {
    sketchfuse_status status = SKETCHFUSE_OK;
    for (int left = prompt_length; left > 0 && !status; left -= LONGEST_RUN)
        status = feed(model, prompt + prompt_length - left, left < LONGEST_RUN ? left : LONGEST_RUN, error);
    for (int count = 0, end = find("<|im_end|>", 10); count < LONGEST_ANSWER && !status; count++) {
        int64_t token = 0;
        for (int each = 1; each < TOKENS; each++)
            if (logits[each] > logits[token]) token = each;
        if (token == end) break;
        fwrite(vocabulary[token].bytes, 1, vocabulary[token].length, stdout);
        fflush(stdout);
        status = feed(model, &token, 1, error);
    }
    putchar('\n');
    return status;
}

static int fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    return 2;
}

int main(int count, char **arguments) {
    if (count != 2 || strlen(arguments[1]) > LONGEST_QUESTION) return fail("give one question, of at most 4000 bytes");
    if (!read_vocabulary("vocabulary.txt")) return fail("vocabulary.txt must be as vocabulary.py writes it");
    add_marker("<|im_start|>"), encode("user\n"), encode(arguments[1]), add_marker("<|im_end|>"), encode("\n");
    add_marker("<|im_start|>"), encode("assistant\n");

    smol_instance *model;
    sketchfuse_error error;
    sketchfuse_options options = {.weights_path = "smol/smol.weights"};
    if (smol_create(&options, &model, &error)) return fail(error.message);
    sketchfuse_status status = answer(model, &error);
    smol_destroy(model);
    return status ? fail(error.message) : 0;
}
