/* What the two halves of the stand-in for libcuda share. */
#include <stddef.h>
#include <stdint.h>

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_FAILED = 719,
};

enum { MOST_THREADS = 128, MOST_PARAMETERS = 512 };

typedef struct {
    uint64_t start, size;
} Span;

typedef struct {
    void (*kernel)(uint64_t *parameters);
    unsigned blocks, threads, spans;
    uint64_t parameters[MOST_PARAMETERS];
    Span reachable[MOST_PARAMETERS]; /* The allocations that the parameters point into. */
} Launch;

/* Tests read the counters and set the rest. */
typedef struct {
    int64_t launches, atomics, downloads, uploads, allocations, bytes, peak_bytes, modules;
    int64_t last_stream, capacity, capability, fail_next;
} Facts;

extern Facts stand_in_facts;

int run_grid(Launch *launch);
